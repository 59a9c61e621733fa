"""Each way in which a config can say the same thing must give the same format."""

from dataclasses import replace

from tests.support.devices import DEVICES
from tests.support.processes import isolated
from tests.support.schemes import BLOCK, GROUP, SCHEMES
from vllm_gaudi.weights import formats

EXPECTED = {
    "gptq-v2-by-format": formats.gptq(4, GROUP, False, False, 2),
    "fp8-block-exponents": formats.fp8((BLOCK, BLOCK), "dynamic", "weight_scale_inv"),
    "fbgemm": formats.fp8(formats.PER_CHANNEL, "dynamic"),
    "mxfp4": formats.mxfp4("weight_packed"),
    "auto-round-gptq": replace(formats.gptq(4, GROUP, True, False, 1), optional_groups=None),
    "auto-round-awq": formats.awq(GROUP),
    "w4a16-reordered-dynamic": formats.packed_integers(4, GROUP, True, True),
}


def formats_of(configs):
    from torch import nn
    from vllm.model_executor.layers.quantization import get_quantization_config

    from vllm_gaudi.plugin.quantization.configs import register_configs

    register_configs()
    parsed = (get_quantization_config(config["quant_method"]).from_config(config) for config in configs)
    return [config.format_of(nn.Linear(1, 1), "model.layers.0.mlp.down_proj") for config in parsed]


def test_other_spellings():
    found = isolated(DEVICES[0], formats_of, [SCHEMES[name].config for name in EXPECTED])
    assert dict(zip(EXPECTED, found, strict=True)) == EXPECTED
