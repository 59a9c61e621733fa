"""Encodes each request's clip into its row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.speech.layer import CrossLayer
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import Recipe
from vllm_gaudi.step.types import ExtraLaunch, Request

ROW_FLAGS = "Lower --max-num-seqs, since each sequence keeps the encoder's keys and values"
_RECIPE = Recipe("speech encoder", ())


class Clip(NamedTuple):
    features: Tensor  # on the host, as the processor gives them


class Clips(Part):
    """The row after the last takes what warm-up encodes."""

    when_out_of_memory = ("encoding a clip", ROW_FLAGS)

    def __init__(
        self,
        encode: Callable[[Tensor], Tensor],
        layers: Sequence[CrossLayer],
        silence: Clip,
        rows: int,
        compiler: Compiler,
    ) -> None:
        """`encode` turns a clip's features into its states."""
        self._encode = encode
        self._device = compiler.device
        self._silence = silence
        self._spare_row = rows
        self._waiting: dict[int, Clip] = {}
        self._keeps = [
            compiler.compile(layer.keep) if self._device.compiles_per_shape else layer.keep for layer in layers
        ]

    def admit(self, row: int, request: Request) -> None:
        if clip := request.attached(Clip):
            self._waiting[row] = clip

    def arrange(self) -> Sequence[ExtraLaunch]:
        launches = [self._launch(row, clip) for row, clip in self._waiting.items()]
        self._waiting.clear()
        return launches

    def warmup_launches(self) -> Sequence[ExtraLaunch]:
        return [self._launch(self._spare_row, self._silence)]

    def _launch(self, row: int, clip: Clip) -> ExtraLaunch:
        return ExtraLaunch(partial(self._run, row, clip), _RECIPE)

    def _run(self, row: int, clip: Clip) -> None:
        features = clip.features.to(self._silence.features.dtype, memory_format=torch.contiguous_format)
        states = self._encode(features.to(self._device.type, non_blocking=True))
        on_device = self._device.upload(np.array([row]))
        for keep in self._keeps:
            keep(states, on_device)
