"""Defines a tower of native resolution on a card.

Each image is padded to a budget, through vLLM's interface for CUDA graphs.

What that interface works out for an image, such as rotary angles, has the image's own size. So it is worked out on the
host, by a twin of the model, and uploaded once padded.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.interfaces import supports_encoder_cudagraph
from vllm.multimodal.inputs import MultiModalKwargsItem

from vllm_gaudi.device.base import Device
from vllm_gaudi.features.images.tower import TowerLaunch
from vllm_gaudi.plugin.towers.whole import Sample, WholeTower, as_batch
from vllm_gaudi.step.buckets import cdiv, make_ladder, round_up
from vllm_gaudi.step.shapes import Recipe

FEWEST_TOKENS = 64
_STRIP = 1024  # tokens. The interface makes up images one token high, and a longer one would pass its rotary table.


class _Layout(NamedTuple):
    """A meta tensor would say the same, but a plan would count it as the card's memory."""

    shape: torch.Size
    dtype: torch.dtype


Form = dict[str, _Layout | int | None]  # of the tower's inputs at one budget; a number is given as it is


class PaddedTower(WholeTower):
    has_known_sizes = True

    def __init__(self, model: Any, samples: Sequence[Sample], device: Device, most_tokens: int) -> None:
        super().__init__(model, samples, device)
        self._run_tower = model.encoder_cudagraph_forward
        self._twin = _host_twin(model, model.get_language_model())
        self._paddings = _config_of_interface(model).padding_logics
        unit = _STRIP if most_tokens > _STRIP else FEWEST_TOKENS
        self.budgets = make_ladder(FEWEST_TOKENS, cdiv(most_tokens, unit) * unit, _STRIP, steps_per_doubling=2)

        smallest, larger = (self._made_up(tokens) for tokens in (FEWEST_TOKENS, 2 * FEWEST_TOKENS))
        self._fixed = {
            name: _form(value)
            for name, value in smallest.items()
            if _form(value) == _form(larger[name])  # the same shape, or the same number
        }
        self._forms = {budget: self._form_at(budget) for budget in self.budgets}

    @staticmethod
    def fits(model: Any, sample: Sample) -> bool:
        """The interface must cover the whole of an image in one pass, with nothing to do after it."""
        has_interface = supports_encoder_cudagraph(model)
        if not has_interface:
            return False
        config = _config_of_interface(model)
        afterwards = type(model).postprocess_encoder_output.__qualname__.partition(".")[0] != "SupportsEncoderCudaGraph"
        if afterwards or "image" not in config.modalities or getattr(config, "capture_axes", ()):
            return False
        (item,) = model.get_encoder_cudagraph_item_specs(as_batch(sample.data, "cpu"))
        return item.output_tokens == sample.tokens

    def cut(self, data: MultiModalKwargsItem, tokens: int) -> Iterator[TowerLaunch]:
        if tokens > self.budgets[-1]:  # vLLM's largest image is an estimate
            yield from super().cut(data, tokens)
            return
        budget = round_up(self.budgets, tokens)
        yield TowerLaunch(partial(self._embed_padded, data, budget), tokens, Recipe("padded tower", (budget,)))

    def samples(self) -> list[TowerLaunch]:
        return [
            TowerLaunch(partial(self._embed_made_up, budget), budget, Recipe("padded tower", (budget,)))
            for budget in self.budgets
        ]

    def _made_up(self, budget: int) -> Mapping[str, Tensor]:
        strips = cdiv(budget, _STRIP)
        dtype = next(self._twin.parameters()).dtype
        return self._twin.prepare_encoder_cudagraph_capture_inputs(budget, strips, strips, "cpu", dtype).values

    def _form_at(self, budget: int) -> Form:
        """A number bounds the segments of attention. That helps only if it is the same at every budget."""
        forms = {name: _form(value) for name, value in self._made_up(budget).items()}
        return {name: form if isinstance(form, _Layout) else None for name, form in forms.items()} | self._fixed

    def _embed_padded(self, data: MultiModalKwargsItem, budget: int) -> Tensor:
        inputs = self._twin.prepare_encoder_cudagraph_replay_buffers(as_batch(data, "cpu"), 1, 1)
        return self._run(inputs.values, budget)

    def _embed_made_up(self, budget: int) -> Tensor:
        """Runs the tower on padding alone."""
        zeros = {
            name: torch.zeros(1, *form.shape[1:], dtype=form.dtype, device="cpu")
            for name, form in self._forms[budget].items()
            if isinstance(form, _Layout)
        }
        return self._run(zeros, budget)

    def _run(self, inputs: Mapping[str, Tensor], budget: int) -> Tensor:
        padded: dict[str, object] = dict(self._forms[budget])
        for name, form in self._forms[budget].items():
            if isinstance(form, _Layout):
                space = torch.zeros(form.shape, dtype=form.dtype, device="cpu")
                self._paddings.get(name, _pad_with_zeros)(space, inputs[name])
                padded[name] = space.to(self._device.type, non_blocking=True)
        return self._run_tower(padded)


def _config_of_interface(model: Any) -> Any:
    """vLLM would count the longest video's frames one by one, for up to a minute. We run each frame by itself."""
    for_one_frame = copy.copy(model)
    for_one_frame.get_max_frames_per_video = lambda: 1
    return for_one_frame.get_encoder_cudagraph_config()


def _form(value: Tensor | None) -> _Layout | int | None:
    if value is None:
        return None
    return _Layout(value.shape, value.dtype) if value.dim() else int(value)


def _pad_with_zeros(space: Tensor, values: Tensor) -> None:
    space[: len(values)] = values


def _host_twin(module: Any, language_model: nn.Module) -> Any:
    """It has host copies of the tables and the embedding of patches, and shares the layers that hold most weights."""
    if module is None or module is language_model or isinstance(module, (nn.ModuleList, LinearBase)):
        return module
    twin = copy.copy(module)
    twin._parameters = {name: _on_host(weight) for name, weight in module._parameters.items()}
    twin._buffers = {name: _on_host(buffer) for name, buffer in module._buffers.items()}
    twin._modules = {name: _host_twin(child, language_model) for name, child in module._modules.items()}
    return twin


def _on_host(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().cpu()
