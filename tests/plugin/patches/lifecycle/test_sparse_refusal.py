import json

import pytest

from tests.support.devices import DEVICES
from tests.support.processes import isolated
from vllm_gaudi.errors import StartupError


def error_of_config(folder, **options):
    from vllm import EngineArgs

    with pytest.raises(StartupError) as error:
        EngineArgs(model=folder, skip_tokenizer_init=True, **options).create_engine_config()
    return str(error.value)


MINIMAX_M3 = {"model_type": "minimax_m3_vl", "architectures": ["MiniMaxM3SparseForConditionalGeneration"]}
SERVED = {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"], "index_topk": 8}


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        (MINIMAX_M3, {}, "of another form"),
        (SERVED, {"model_impl": "transformers"}, "in transformers' own code"),
        (SERVED, {"env": {"VLLM_MLA_DISABLE": "1"}}, "with VLLM_MLA_DISABLE"),
    ],
)
def test_it_is_refused_by_name(tmp_path, config, options, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert f"support sparse attention {named}" in isolated(DEVICES[0], error_of_config, str(tmp_path), **options)
