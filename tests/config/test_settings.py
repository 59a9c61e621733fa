import re

import pytest

from tests.support.devices import ROOT
from vllm_gaudi.config.ignored import IGNORED, ignored_notes
from vllm_gaudi.config.settings import AXES, BOUNDS, KERNEL_VARIABLES, Settings
from vllm_gaudi.errors import StartupError


@pytest.mark.parametrize("typed", ["true", "True", "1", "on", " YES ", '"t"', "' y '", "true\r", "“true”"])
def test_yes_as_people_type_it(typed):
    assert Settings.read({"VLLM_SKIP_WARMUP": typed}).skip_warmup is True


@pytest.mark.parametrize("typed", ["false", "0", "Off", " no", "'F'"])
def test_no_as_people_type_it(typed):
    assert Settings.read({"VLLM_DELAYED_SAMPLING": typed}).delayed_sampling is False


@pytest.mark.parametrize("typed", ["", "  ", '""'])
def test_empty_means_unset(typed):
    assert Settings.read(dict.fromkeys(Settings.variables(), typed)) == Settings()


def test_other_values():
    settings = Settings.read(
        {"VLLM_BUCKETING_STRATEGY": " 'LIN'", "HABANA_VISIBLE_MODULES": "4, 2,", "VLLM_DECODE_BS_BUCKET_MAX": '"64"'}
    )
    assert (settings.strategy, settings.modules, settings.ranges) == ("lin", (4, 2), {"VLLM_DECODE_BS_BUCKET_MAX": 64})


@pytest.mark.parametrize(
    "environ",
    [
        {"VLLM_SKIP_WARMUP": "maybe"},
        {"VLLM_GRAPH_RESERVED_MEM": "10"},
        {"VLLM_GRAPH_RESERVED_MEM": "0,1"},
        {"VLLM_GRAPH_RESERVED_MEM": "nan"},
        {"VLLM_GAUDI_DEVICE": "cuda"},
        {"HABANA_VISIBLE_MODULES": "0,0"},
        {"HABANA_VISIBLE_MODULES": "0-3"},
        {"VLLM_DECODE_BS_BUCKET_STEP": "0"},
        {"VLLM_DECODE_BS_BUCKET_MAX": "1,024"},
        {"VLLM_DECODE_BS_BUCKET_MAX": "1.000"},
        {"VLLM_PROMPT_CTX_BUCKET_PAD_PERCENT": "51"},
        {"VLLM_DECODE_BS_BUCKET_MIN": "9", "VLLM_DECODE_BS_BUCKET_MAX": "8"},
        {"VLLM_PROMPT_SEQ_BUCKET_MAX": "9", "VLLM_PROMPT_QUERY_BUCKET_MAX": "8"},
        {"VLLM_SKIP_WARMUP": "1", "VLLM_FULL_WARMUP": "1"},
    ],
)
def test_errors_name_the_variable(environ):
    with pytest.raises(StartupError) as error:
        Settings.read(environ)
    assert all(name in str(error.value) for name in environ)


def test_variables_without_effect_share_a_note_for_each_reason():
    notes = ignored_notes({"VLLM_CONTIGUOUS_PA": "true", "VLLM_DEFRAG": "1", "HPU_FUSED_MOE": "0", "VLLM_DEBUG": ""})
    assert [note.partition(":")[0] for note in notes] == ["VLLM_CONTIGUOUS_PA=true VLLM_DEFRAG=1", "HPU_FUSED_MOE=0"]
    assert ignored_notes({"HOME": "/"}) == []


def test_the_manual_lists_exactly_the_models_settings():
    page = (ROOT / "docs" / "settings.md").read_text()
    documented = dict(re.findall(r"^\| `([A-Z0-9_]+)` \| (\S+) \|", page, re.MULTILINE))
    defaults = {field.alias: field.default for field in Settings.model_fields.values() if field.alias}
    defaults |= dict.fromkeys(KERNEL_VARIABLES, True)
    assert documented == {
        name: "unset" if default in (None, ()) else f"`{str(default).lower()}`" for name, default in defaults.items()
    }
    assert all(f"`{part}`" in page for part in (*AXES, *BOUNDS))
    moving = (ROOT / "docs" / "intel-settings.md").read_text()
    assert all(f"`{name}`" in moving for name in IGNORED)
