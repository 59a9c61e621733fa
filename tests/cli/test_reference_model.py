"""The reference that `check` reads from disk as it goes, against transformers loaded whole."""

import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.support.families import FAMILIES
from tests.support.models import DENSE, MOE, tiny
from tests.support.processes import isolated
from tests.support.quantized import mxfp4, quantized, rewritten
from tests.support.server import prompt

TOKENS = prompt(40)


def plain_config(folder):
    """All that the reference reads of an engine's config, which takes seconds to make."""
    model = SimpleNamespace(model=folder, revision=None, trust_remote_code=False)
    model.model_arch_config = SimpleNamespace(quantization_config=None)
    return SimpleNamespace(model_config=model, load_config=SimpleNamespace(download_dir=None))


def engine_config(folder):
    from vllm import EngineArgs

    return EngineArgs(folder, dtype="float32", max_model_len=128).create_engine_config()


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
    assert_like_their_judges([quantized("mixtral", "fp8-block"), quantized("llama", "awq"), mxfp4()], engine_config)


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
