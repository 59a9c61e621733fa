"""Each field of vLLM's config is served, refused by name or harmless, and config_fields.yaml says which."""

import dataclasses
import os
import re
import typing
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import yaml

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.pooling import tiny_pooler
from tests.support.processes import isolated
from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.compat import ON_0_26, VERSION

INVENTORY = Path(__file__).with_name("config_fields.yaml")
ADVICE = f"""Read who uses each in vLLM, and list it in {INVENTORY.name}:
- as served, if the front end, the engine or the scheduler applies it and our runner copes;
- as harmless, if it changes no result here;
- as refused, and in plugin/platform/refused_fields.py, if only vLLM's own runner would apply it."""

NGRAMS = "--speculative-config.method=ngram --speculative-config.num_speculative_tokens=2"
# Here and below, + and - mark versions as they do in the inventory.
VARIABLES = [
    "VLLM_BATCH_INVARIANT",
    "VLLM_COMPUTE_NANS_IN_LOGITS",
    "+VLLM_RAISE_ON_LOGIT_NANS",
    "+VLLM_USE_HW_AGNOSTIC",
    "VLLM_USE_RUST_FRONTEND",
]
# What a refusal must say, and a command line that vLLM itself lets through to it.
TYPED = {
    "use_non_causal in --attention-config": "--attention-config.use_non_causal=true",
    "--moe-backend triton: ": "--moe-backend triton",
    "above --max-num-batched-tokens": "--max-num-batched-tokens 512 --max-num-scheduled-tokens 513",
    "use_local_argmax_reduction in": f"{NGRAMS} --speculative-config.use_local_argmax_reduction=true",
    "+--async-scheduling-depth 3: ": "--async-scheduling-depth 3",
    "+--mamba-ssm-cache-dtype fp8: ": "--mamba-ssm-cache-dtype fp8",
    "+--masked-token-ids: ": "--masked-token-ids 0",
    "+--sleep-mode-backend criu: ": "--sleep-mode-backend criu",
    "+--model-share-config: ": "--model-share-config.export=true",
    "+(sliding_window_cache_dtype)": "--kv-cache-dtype nvfp4_swa_fp8",
}
# A model, and flags that are served.
SERVED = {
    "dense": ("llama", ""),
    "MoE": ("mixtral", ""),
    "hybrid": ("granite4", ""),
    "multimodal": ("qwen3_vl", ""),
    "pooling": ("bert", ""),
    "LoRA": ("llama", "--enable-lora"),
    "n-grams": ("llama", NGRAMS),
    "a 16-bit state": ("granite4", "--mamba-ssm-cache-dtype float16"),
    "a full step": ("llama", "--max-num-batched-tokens 512 --max-num-scheduled-tokens 512"),
    "the torch profiler": ("llama", "--profiler-config.profiler=torch --profiler-config.torch_profiler_dir=traces"),
}


class Entry(NamedTuple):
    path: str
    marked_name: str
    verdict: str
    example: object = None

    @property
    def name(self):
        return unmarked(self.marked_name)

    @property
    def field(self):
        return dotted(self.path, self.name)


def unmarked(text):
    return text.lstrip("+-")


def is_for_this_version(marked):
    return not marked.startswith("+" if ON_0_26 else "-")


def dotted(path, name):
    return f"{path}.{name}" if path else name


def read_inventory():
    for path, lists in yaml.safe_load(INVENTORY.read_text()).items():
        for name, example in lists.pop("refused", {}).items():
            yield Entry(path, name, "refused", example)
        lists["harmless"] = " ".join(lists.get("harmless", {}).values())
        for verdict in ("served", "refused elsewhere", "harmless"):
            yield from (Entry(path, name, verdict) for name in lists.get(verdict, "").split())


ALL_ENTRIES = list(read_inventory())
ENTRIES = [entry for entry in ALL_ENTRIES if is_for_this_version(entry.marked_name)]


def config_classes_in(annotation):
    """Those in a union or a container too, with the subclasses of each."""
    if dataclasses.is_dataclass(annotation) and annotation.__module__.startswith("vllm."):
        yield annotation
        parts = annotation.__subclasses__()
    else:
        parts = (*typing.get_args(annotation), *getattr(annotation, "__orig_bases__", ()))
    for part in parts:
        yield from config_classes_in(part)


def installed_fields():
    """A class that is reached twice counts under its shortest path."""
    from vllm.config import VllmConfig

    refused = {entry.field for entry in ENTRIES if entry.verdict.startswith("refused")}
    found = set()
    paths = {VllmConfig: ""}
    waiting = [VllmConfig]
    while waiting:
        owner = waiting.pop(0)
        for field in dataclasses.fields(owner):
            path = dotted(paths[owner], field.name)
            found.add(path)
            annotation = typing.get_type_hints(owner)[field.name] if isinstance(field.type, str) else field.type
            for inner in config_classes_in(annotation):
                if inner not in paths and path not in refused:
                    paths[inner] = path
                    waiting.append(inner)
    return found


class Commands:
    """Builds configs as `vllm serve` would."""

    def __init__(self, folders):
        from vllm import AsyncEngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        self.folders = folders
        self.parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())

    def config(self, model, flags=""):
        from vllm import AsyncEngineArgs

        arguments = self.parser.parse_args(["--model", self.folders[model], *flags.split()])
        return AsyncEngineArgs.from_cli_args(arguments).create_engine_config()

    def config_and_refusals(self, model, flags):
        """The table's alone, both as the platform is asked and once vLLM has finished the config."""
        from vllm_gaudi.plugin.platform.refused_fields import refused_fields

        found = []
        check = "vllm_gaudi.plugin.platform.refusals.refuse_unsupported"
        with mock.patch(check, lambda config: found.extend(refused_fields(config))):
            config = self.config(model, flags)
        return config, found + refused_fields(config)

    def error(self, flags):
        try:
            self.config("llama", flags)
        except StartupError as error:
            return str(error)
        return "accepted"


def refusals_of_examples(configs):
    """Each is set on a finished config, since vLLM lets some through only on a GPU or beside other flags."""
    from vllm_gaudi.plugin.platform.refused_fields import owner_at, refused_fields

    found = {}
    for entry in (entry for entry in ENTRIES if entry.verdict == "refused"):
        for config in configs:
            if hasattr(owner := owner_at(config, entry.path), entry.name):
                with mock.patch.object(owner, entry.name, entry.example):
                    found[entry.field] = refused_fields(config)
    return found


def refusals_of_variables(commands):
    found = {}
    for name in map(unmarked, filter(is_for_this_version, VARIABLES)):
        with mock.patch.dict(os.environ, {name: "1"}):
            found[name] = commands.error("")
    return found


def survey(folders):
    from vllm_gaudi.plugin.platform import refused_fields as product

    commands = Commands(folders)
    served = {name: commands.config_and_refusals(*case) for name, case in SERVED.items()}
    return {
        "fields": installed_fields(),
        "flags": set(commands.parser._option_string_actions),
        "table": {
            dotted(path, name): row.feature for path, rows in product.FIELDS.items() for name, row in rows.items()
        },
        "table of variables": set(product.VARIABLES),
        "served": {name: refusals for name, (_, refusals) in served.items()},
        "examples": refusals_of_examples([config for config, _ in served.values()]),
        "typed": {unmarked(words): commands.error(TYPED[words]) for words in filter(is_for_this_version, TYPED)},
        "variables": refusals_of_variables(commands),
    }


@pytest.fixture(scope="module")
def found():
    models = {model for model, _ in SERVED.values()}
    folders = {model: (tiny_pooler if model == "bert" else tiny)(model)[0] for model in models}
    return isolated(DEVICES[0], survey, folders)


pytestmark = pytest.mark.xdist_group("config-fields")  # so that one process surveys for all


def test_every_field_of_vllm_is_listed(found):
    unlisted = sorted(found["fields"] - {entry.field for entry in ENTRIES})
    assert not unlisted, f"vLLM {VERSION} has fields that are in no list: {', '.join(unlisted)}.\n{ADVICE}"


def test_every_listed_field_exists_and_is_listed_once(found):
    counts = Counter(entry.field for entry in ENTRIES)
    gone = sorted(counts.keys() - found["fields"])
    assert not gone, f"vLLM {VERSION} lacks {', '.join(gone)}. Follow each if it has moved, or mark or delete it."
    assert [field for field, count in counts.items() if count > 1] == []


def test_the_inventory_and_the_table_refuse_the_same(found):
    assert {entry.field for entry in ALL_ENTRIES if entry.verdict == "refused"} == found["table"].keys()
    assert set(map(unmarked, VARIABLES)) == found["table of variables"]


def test_each_refused_field_is_refused_by_a_flag_that_exists(found):
    features = {entry.field: found["table"][entry.field] for entry in ENTRIES if entry.verdict == "refused"}
    assert found["examples"] == {field: [feature] for field, feature in features.items()}
    flags = {field: set(re.findall(r"--[\w-]+", feature)) for field, feature in features.items()}
    assert {field: named for field, named in flags.items() if not named or named - found["flags"]} == {}


@pytest.mark.parametrize("kind", ["typed", "variables"])
def test_a_refusal_stops_the_config_from_being_built(found, kind):
    assert {words: error for words, error in found[kind].items() if words not in error} == {}


def test_what_is_served_is_not_refused(found):
    assert found["served"] == {name: [] for name in SERVED}
