import json

import pytest

from tests.support.devices import DEVICES
from tests.support.processes import isolated
from vllm_gaudi.errors import StartupError


def error_of_config(folder):
    from vllm import EngineArgs

    with pytest.raises(StartupError) as error:
        EngineArgs(model=folder, skip_tokenizer_init=True).create_engine_config()
    return str(error.value)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "minimax_m3_vl", "architectures": ["MiniMaxM3SparseForConditionalGeneration"]},
        {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"], "index_topk": 8},
    ],
    ids=lambda config: config["model_type"],
)
def test_sparse_attention_is_refused_by_name(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "does not support sparse attention" in isolated(DEVICES[0], error_of_config, str(tmp_path))
