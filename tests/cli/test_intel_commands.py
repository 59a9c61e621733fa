"""Commands that were written for Intel's plugin, put through `plan` at their models' real sizes."""

import json
import re
import shlex
import shutil

import pytest
import yaml

from benchmarks.real_models import MODELS
from tests.cli.test_plan import planned
from tests.support.devices import ROOT
from tests.support.vision import tiny_vision

COMMANDS = yaml.safe_load((ROOT / "tests" / "cli" / "intel_commands.yaml").read_text())
QUICK = ".jenkins/benchmark/run-benchmark.sh"


def write_model(command, folder):
    config = MODELS.get(command.get("model"), {})
    if "tower" in command:
        source = tiny_vision(command["tower"])[0]
        shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
        config = json.loads((folder / "config.json").read_text()) | config
        text = config["text_config"] = {**config["text_config"], "max_position_embeddings": 262144}
        if "out_hidden_size" in config["vision_config"]:
            config["vision_config"]["out_hidden_size"] = text["hidden_size"]
    (folder / "config.json").write_text(json.dumps(config))


def as_case(number, command):
    marks = [] if command["source"].endswith(QUICK) else [pytest.mark.slow]
    return pytest.param(command, marks=marks, id=f"{number}-{command.get('model') or command['tower']}")


@pytest.mark.parametrize("command", [as_case(*each) for each in enumerate(COMMANDS)])
def test_it_starts_or_is_told_why_not(command, tmp_path):
    write_model(command, tmp_path)
    env = dict(each.split("=") for each in command.get("variables", "").split())
    if "inc" in command:
        (tmp_path / "inc.json").write_text(command["inc"])
        env["QUANT_CONFIG"] = str(tmp_path / "inc.json")
    report = planned(tmp_path, "--card", command["card"], *shlex.split(command["flags"]), env=env)
    assert bool(report["fits"]) == ("stops" not in command), report["reason"]
    assert command.get("stops", "") in report["reason"]
    if "Intel's plugin" in report["reason"]:
        assert report["alternatives"][0]["flags"] in report["reason"]


def test_the_manual_has_their_count():
    page = " ".join((ROOT / "docs" / "moving-from-intel.md").read_text().split())
    starting, tried = re.search(r"(\d+) of (\d+) start unchanged", page).groups()
    assert (int(starting), int(tried)) == (sum("stops" not in command for command in COMMANDS), len(COMMANDS))
