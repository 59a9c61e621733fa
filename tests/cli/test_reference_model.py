"""The reference that `check` reads from disk as it goes, against transformers loaded whole."""

import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.support.families import FAMILIES
from tests.support.models import DENSE, MOE, Judge, tiny
from tests.support.processes import isolated
from tests.support.quantized import mxfp4, quantized, rewritten
from tests.support.server import prompt

TOKENS = prompt(40)


def plain_config(folder):
    """All that the reference reads of an engine's config, which takes seconds to make."""
    model = SimpleNamespace(model=folder, revision=None, trust_remote_code=False, hf_config_path=None, hf_overrides={})
    model.model_arch_config = SimpleNamespace(quantization_config=None)
    return SimpleNamespace(model_config=model, load_config=SimpleNamespace(download_dir=None))


def engine_config(folder, **options):
    from vllm import EngineArgs

    return EngineArgs(folder, dtype="float32", max_model_len=128, **options).create_engine_config()


def logits_and_peak(folder, make_config=plain_config):
    """The peak is the most bytes of weights that were in memory when one more had been read, loading included."""
    from vllm_gaudi.cli.check.on_disk import OnDisk
    from vllm_gaudi.cli.check.reference_model import load_reference_model

    live = weakref.WeakSet()
    sizes = []
    read = OnDisk.value

    def counted(weight):
        value = read(weight)
        live.add(value.untyped_storage())
        sizes.append(sum(storage.nbytes() for storage in live if storage.resizable()))  # not a mapped file
        return value

    with mock.patch.object(OnDisk, "value", counted), torch.no_grad():
        model, _ = load_reference_model(make_config(folder))
        assert all(isinstance(weight, OnDisk) for weight in model.parameters())
        return model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy(), max(sizes)


def logits_of_each(folders, make_config=plain_config):
    return [logits_and_peak(folder, make_config)[0] for folder in folders]


def assert_like_their_judges(models, make_config=plain_config):
    results = isolated("cpu", logits_of_each, [folder for folder, _ in models], make_config)
    for (_, judge), logits in zip(models, results, strict=True):
        assert logits == pytest.approx(judge.logits(TOKENS).numpy(), abs=1e-3), type(judge.model).__name__


@pytest.mark.parametrize(
    "names",
    [("gemma3", "mixtral", "qwen3_next"), pytest.param((*DENSE, *MOE, *FAMILIES), marks=pytest.mark.slow)],
    ids=["some", "all"],
)
def test_each_family_gives_the_logits_of_the_whole_model(names):
    assert_like_their_judges(list(map(tiny, names)))


@pytest.mark.slow
def test_a_quantized_checkpoint_gives_the_logits_of_its_twin():
    cases = [("mixtral", "fp8-block"), ("mixtral", "mxfp4"), *(("llama", each) for each in ("awq", "auto-round-gptq"))]
    assert_like_their_judges([*(quantized(*case) for case in cases), mxfp4()], engine_config)


def stack_experts(tensors):
    """From Mixtral's tensor for each expert to one for all, under the names that Qwen3-VL has."""
    parts = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
    for block in {name.partition(".experts.")[0] for name in parts}:
        experts = range(len(tensors[f"{block}.gate.weight"]))
        for stacked, matrices in (("gate_up_proj", ("w1", "w3")), ("down_proj", ("w2",))):
            for suffix in ("", "_scale_inv"):
                each = [
                    torch.cat([parts[f"{block}.experts.{expert}.{matrix}.weight{suffix}"] for matrix in matrices])
                    for expert in experts
                ]
                tensors[f"{block}.experts.{stacked}{suffix}"] = torch.stack(each)


@pytest.mark.slow
def test_quantized_experts_that_are_stacked_in_one_tensor():
    source, twin = quantized("mixtral", "fp8-block")
    assert_like_their_judges([(rewritten(source, stack_experts), twin)], engine_config)


@pytest.mark.slow
def test_codes_without_their_scales_are_not_taken_for_weights():
    source, _ = quantized("mixtral", "fp8-block")
    folder = rewritten(source, lambda tensors: tensors.pop("model.layers.0.self_attn.o_proj.weight_scale_inv"))
    with pytest.raises(AssertionError, match=r"no scales that it can apply to .*0\.self_attn\.o_proj"):
        isolated("cpu", logits_and_peak, folder, engine_config)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["hf_overrides", "hf_config_path"])
def test_the_config_is_the_one_that_the_flags_give(option):
    from transformers import AutoModelForCausalLM

    folder, unchanged = tiny("llama")
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
    changes = {"rope_parameters": rope, "rms_norm_eps": 0.1}
    changed = rewritten(folder, **changes)
    judge = Judge(AutoModelForCausalLM.from_pretrained(changed, dtype=torch.float32).eval())
    assert (judge.logits(TOKENS) - unchanged.logits(TOKENS)).abs().max() > 0.1
    value = changes if option == "hf_overrides" else changed
    assert_like_their_judges([(folder, judge)], partial(engine_config, **{option: value}))


def test_a_checkpoint_in_torchs_own_format(tmp_path):
    folder, judge = tiny("llama")
    judge.model.config.save_pretrained(tmp_path)
    torch.save(load_file(f"{folder}/model.safetensors"), tmp_path / "pytorch_model.bin")
    assert_like_their_judges([(str(tmp_path), judge)])


def test_little_more_than_a_layer_is_in_memory():
    source, judge = tiny("mixtral", num_hidden_layers=6)
    folder = rewritten(source, lambda tensors: tensors.update({name: tensors[name].bfloat16() for name in tensors}))
    _, peak = isolated("cpu", logits_and_peak, folder)
    layer_bytes = sum(weight.nbytes for weight in judge.model.model.layers[0].parameters())
    assert layer_bytes / 2 < peak < 1.5 * layer_bytes


def test_a_missing_weight_is_named_and_not_made_up():
    folder = rewritten(tiny("llama")[0], lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(AssertionError, match=r"finds no model\.norm\.weight"):
        isolated("cpu", logits_and_peak, folder)
