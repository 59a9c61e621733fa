"""Connects a multimodal model's tower and language model to the runner's image pool."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import SchedulerConfig, VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding
from vllm.model_executor.models.interfaces import SupportsMRoPE, SupportsMultiModal
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_gaudi.cache.encoder.layer import encoder_layers
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.errors import StartupError, refuse_any
from vllm_gaudi.features.images.axes import AxisPositions, RequestShifts
from vllm_gaudi.features.images.model import IMAGE_EMBEDDINGS, IS_IMAGE, ModelWithImages
from vllm_gaudi.features.images.placing import IMAGE_FLAGS, ImagePlacer, RequestImages
from vllm_gaudi.features.images.pool import ImagePool
from vllm_gaudi.features.images.tower import Image, Tower
from vllm_gaudi.log import logger
from vllm_gaudi.model.compiled import CompiledModel
from vllm_gaudi.model.layer_inputs import Deepstack, owner_of_deepstack
from vllm_gaudi.model.regions import decoder_layers
from vllm_gaudi.plugin.adopt.attention import PagedAttention
from vllm_gaudi.plugin.adopt.norm_and_rotary import give_each_axis_its_position
from vllm_gaudi.plugin.adopt.tower_attention import holds_tower_attention
from vllm_gaudi.plugin.adopt.transformers_backend import is_transformers_code
from vllm_gaudi.plugin.compat.settled import dtype_of
from vllm_gaudi.plugin.compat.version import Arrival
from vllm_gaudi.plugin.features.feature import Assembly, Feature, Setup
from vllm_gaudi.plugin.platform.images import COMPLEX_TOWER, TEXT_ALONE, takes_media
from vllm_gaudi.plugin.towers.audio import WithAudio
from vllm_gaudi.plugin.towers.choose import choose_tower, made_up_prompts
from vllm_gaudi.plugin.towers.complex_numbers import RefusingComplexNumbers
from vllm_gaudi.plugin.towers.framed import FramedTower
from vllm_gaudi.plugin.towers.joining import joins_plainly
from vllm_gaudi.plugin.towers.whole import positions_of
from vllm_gaudi.step.types import Request

_MEDIA = ("image", "video", "audio")
_JOINED_OTHERWISE = f"the way in which this model joins images to text {TEXT_ALONE}"
_UNPADDED = "This model's image tower cannot be padded to sizes that are known beforehand"


class Images(Feature):
    doing = "setting up the image tower"
    memory_advice = IMAGE_FLAGS

    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return takes_media(config.model_config)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.pool: ImagePool | None = None  # a later stage of a pipeline needs only the positions
        for rotary in _multi_axis_rotaries(setup.model) if setup.config.model_config.uses_mrope else ():
            give_each_axis_its_position(rotary)
        if get_pp_group().is_first_rank:
            with setup.model_scope():
                self.pool, self._sample = _build_pool(setup.model, setup.config, setup.compiler, setup.settings)

    def build(self, assembly: Assembly) -> None:
        config = self.setup.config
        if self.pool:
            assembly.model = _with_images(assembly.model, self.setup.model, self._sample)
            assembly.parts.append(ImagePlacer(self.pool, config.model_config.is_mm_prefix_lm))
        if config.model_config.uses_mrope:
            assembly.parts.append(AxisPositions(config.scheduler_config.max_num_seqs))

    def before_step(self, scheduled: SchedulerOutput) -> None:
        if self.pool:
            self.pool.drop(scheduled.free_encoder_mm_hashes)

    def attach(self, request: Request, arrival: Arrival) -> Request:
        if not arrival.mm_features:
            return request
        model_config = self.setup.config.model_config
        if model_config.uses_mrope:
            prompt = request.token_ids[: request.prompt_length].tolist()
            request = request.with_attached(
                _axis_shifts(cast(SupportsMRoPE, self.setup.model), prompt, arrival.mm_features)
            )
        has_embedding = request.token_ids < model_config.get_vocab_size()  # an image's placeholder may have none
        request = replace(request, token_ids=np.where(has_embedding, request.token_ids, 0))
        images = [Image(each.identifier, positions_of(each.mm_position), each.data) for each in arrival.mm_features]
        return request.with_attached(RequestImages(images))


def _build_pool(
    model: nn.Module, config: VllmConfig, compiler: Compiler, settings: Settings
) -> tuple[ImagePool, Tensor]:
    """Gives the pool, and some image's embeddings."""
    device = compiler.device
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY)
    _refuse_other_designs(model, config, budget)
    most_tokens = min(budget.mm_max_toks_per_item["image"], config.model_config.max_model_len)
    if config.model_config.is_mm_prefix_lm:
        _require_room_for_an_image(config.scheduler_config, most_tokens)
        _let_images_look_ahead(model, most_tokens)

    prompts = made_up_prompts(budget.processor)
    tower = choose_tower(cast(SupportsMultiModal, model), prompts, most_tokens, device)
    if device.compiles_per_shape and not tower.has_known_sizes:
        if settings.full_warmup:
            raise StartupError(f"{_UNPADDED}, which VLLM_FULL_WARMUP needs. Unset it, or pass --language-model-only.")
        logger.warning("%s. Each new size compiles, and adds to vllm_gaudi:compiles_after_warmup.", _UNPADDED)
    with contextlib.nullcontext() if device.type == "cpu" else RefusingComplexNumbers():
        sample = tower.embed_sample()  # before its layers are compiled, or the check would be traced too
    refuse_any({_JOINED_OTHERWISE: is_transformers_code(model) and not joins_plainly(model, prompts[0], device.type)})
    if device.compiles_per_shape and tower.has_known_sizes:
        for layer in decoder_layers(model, holds_tower_attention):
            layer.forward = compiler.compile(layer.forward)

    for_all: Tower = FramedTower(tower) if "video" in budget.mm_max_toks_per_item else tower
    if "audio" in budget.mm_max_toks_per_item:
        for_all = WithAudio(for_all, model, budget.mm_max_toks_per_item["audio"], device)
    pool = ImagePool(for_all, budget.encoder_cache_size, sample.shape[1], dtype_of(config.model_config), device)
    return pool, sample


def _multi_axis_rotaries(model: nn.Module) -> list[MRotaryEmbedding]:
    return [layer for layer in model.modules() if isinstance(layer, MRotaryEmbedding)]


def _refuse_other_designs(model: nn.Module, config: VllmConfig, budget: MultiModalBudget) -> None:
    rotaries = _multi_axis_rotaries(model)
    knows_axes = rotaries and all(hasattr(layer, "column_axes") for layer in rotaries)
    refuse_any(
        {
            **{f"{name} input {TEXT_ALONE}": name not in _MEDIA for name in budget.mm_max_toks_per_item},
            f"images in an encoder {TEXT_ALONE}": encoder_layers(model),
            COMPLEX_TOWER: any(table.is_complex() and not table.is_cpu for table in model.buffers()),
            f"images with this model's multi-axis positions {TEXT_ALONE}": config.model_config.uses_mrope
            and not knows_axes,
        }
    )


def _require_room_for_an_image(scheduler: SchedulerConfig, tokens: int) -> None:
    for flag, limit in (
        ("--max-num-batched-tokens", scheduler.max_num_batched_tokens),
        ("--long-prefill-token-threshold", scheduler.long_prefill_token_threshold or tokens),
    ):
        if limit < tokens:
            raise StartupError(
                f"This model attends both ways within an image, so a step must hold a whole one. Raise {flag} "
                f"from {limit} to {tokens} or more."
            )


def _let_images_look_ahead(model: nn.Module, tokens: int) -> None:
    """vLLM marks the models in which only some layers do, and those layers."""
    mark = "mm_prefix_clamp_sliding_window"
    for layer in model.modules():
        if isinstance(layer, PagedAttention) and (getattr(layer, mark, False) or not getattr(model, mark, False)):
            spec = layer.paged.spec
            layer.paged.spec = replace(spec, rule=replace(spec.rule, ahead=tokens))


def _with_images(compiled: CompiledModel, model: Any, sample: Tensor) -> CompiledModel:
    """We put an image's embeddings in its tokens' place. A model that does anything else with them is refused."""
    ids = torch.zeros(2, dtype=torch.long).to(sample.device)
    is_image = torch.tensor([True, False]).to(sample.device)
    text = model.embed_input_ids(ids)
    has_levels = sample.shape[1] > text.shape[1]
    owner = owner_of_deepstack(model)
    layer_inputs = Deepstack(owner) if has_levels and owner is not None else compiled.layer_inputs
    compiled = ModelWithImages(compiled.module, compiled.first_layers, compiled.final_states, layer_inputs)

    fits = owner is not None or not has_levels
    if fits:
        image = torch.randn(1, sample.shape[1], generator=torch.Generator().manual_seed(0)).to(text.dtype)
        ours = compiled.embed(ids, {IMAGE_EMBEDDINGS: image.repeat(2, 1).to(sample.device), IS_IMAGE: is_image})[0]
        switches = _switches(model)
        theirs = model.embed_input_ids(ids, [image.to(sample.device)], is_multimodal=is_image)
        fits = torch.equal(ours.cpu(), theirs.cpu()) and _switches(model) == switches
    refuse_any({_JOINED_OTHERWISE: not fits})
    return compiled


def _switches(model: nn.Module) -> dict[str, bool | None]:
    """A model may note that it has seen an image, or which tokens were one, and then run otherwise."""
    return {name: value for name, value in vars(model).items() if isinstance(value, bool | None)}


def _axis_shifts(model: SupportsMRoPE, prompt: list[int], features: Sequence[MultiModalFeatureSpec]) -> RequestShifts:
    positions, later_shift = model.get_mrope_input_positions(list(prompt), list(features))
    of_prompt = positions.numpy() - np.arange(len(prompt))
    return RequestShifts(np.pad(of_prompt, ((0, 0), (0, 1)), constant_values=later_shift))
