"""`check --perplexity`, against transformers' own loss."""

import re

import pytest
import torch
from transformers import AutoTokenizer

from tests.cli.test_check import check, report_in, run_check
from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.processes import Child
from tests.support.quantized import quantized

TEXT = "".join(f"Line {number} of a text, with a café.\n" for number in range(12))


def perplexities(log):
    rows = {row["name"].partition(", ")[2]: row for row in report_in(log)["checks"] if "perplexity" in row["name"]}
    return {name: float(re.match(r"[\d.]+", row["detail"])[0]) for name, row in rows.items()}, rows


def expected(folder, judge):
    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT, add_special_tokens=False)
    windows = torch.tensor(tokens[: len(tokens) // 8 * 8]).view(8, -1)
    with torch.no_grad():
        return float(judge.model(windows, labels=windows).loss.exp())


def test_a_sound_server_has_the_references_in_prompts_and_in_decodes(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8-sig", newline="\r\n")
    flags = ("--json", "--enforce-eager", "--perplexity", str(tmp_path / "text"))
    code, log = check(DEVICES[-1], *flags)
    assert code == 0, log[-3000:]
    wanted = pytest.approx(expected(*tiny("llama")), rel=1e-4)
    assert perplexities(log)[0] == dict.fromkeys(("reference", "prompts", "decodes"), wanted)


@pytest.mark.slow
def test_only_the_figure_for_decodes_shows_how_they_multiply_an_fp8_cache(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    flags = ("--json", "--enforce-eager", "--kv-cache-dtype=fp8", "--perplexity", str(tmp_path / "text"))
    narrow, wide = (perplexities(check(DEVICES[-1], *flags, env={"VLLM_GAUDI_FP8_ATTENTION": on})[1])[0] for on in "10")
    assert narrow["prompts"] == wide["prompts"] != wide["reference"]
    assert narrow["decodes"] != wide["decodes"]


@pytest.mark.slow
def test_intels_variable_reaches_both_engines_when_they_are_spawned(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    (tmp_path / "inc.json").write_text('{"mode": "QUANTIZE"}')
    env = {"QUANT_CONFIG": str(tmp_path / "inc.json"), "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    flags = ("--json", "--enforce-eager", "--perplexity", str(tmp_path / "text"))
    found, _ = perplexities(check(DEVICES[0], *flags, env=env)[1])
    assert found["decodes"] == pytest.approx(found["prompts"], rel=1e-5)
    assert found["decodes"] != pytest.approx(found["reference"], rel=1e-4)


@pytest.mark.slow
def test_a_quantized_checkpoint_is_compared_with_its_original(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    folder, twin = quantized("llama", "awq")
    flags = (folder, "--dtype=float32", "--json", "--enforce-eager", "--perplexity", str(tmp_path / "text"))
    with Child(DEVICES[0], run_check, *flags, "--reference", tiny("llama")[0]) as child:
        child.result()
        found, _ = perplexities(child.log)
    assert found["reference"] == pytest.approx(expected(*tiny("llama")), rel=1e-4)
    assert found["decodes"] == pytest.approx(expected(folder, twin), rel=1e-3)


@pytest.mark.parametrize(("content", "message"), [("text".encode("utf-16"), "is not UTF-8"), (None, "cannot be read")])
def test_a_file_that_cannot_be_read(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        run_check("--perplexity", str(tmp_path / "text"))
    assert message in capsys.readouterr().err


def test_a_text_that_is_too_short(tmp_path):
    (tmp_path / "text").write_text("")
    code, log = check(DEVICES[0], "--perplexity", str(tmp_path / "text"))
    assert (code, "The text has 0 tokens" in log) == (1, True)
