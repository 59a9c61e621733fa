"""Builds a model and loads its weights, with vLLM's own loader."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.parameter import BasevLLMParameter

from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Device
from vllm_gaudi.device.card import Card
from vllm_gaudi.plugin.adopt.adopters import refuse_unknown_layers, refusing_unbuildable_layers
from vllm_gaudi.plugin.adopt.latent import expect_cache_scales, register_latent
from vllm_gaudi.plugin.adopt.moe import register_moe
from vllm_gaudi.plugin.compat.settled import dtype_of
from vllm_gaudi.plugin.features.host_pooler import parts_of
from vllm_gaudi.plugin.quantization.cache_scales import LatentScales
from vllm_gaudi.plugin.quantization.linear import QuantizedLinear
from vllm_gaudi.plugin.quantization.loaders import refuse_half_reordered, refuse_replaced_loaders
from vllm_gaudi.plugin.quantization.served import Loading, Served
from vllm_gaudi.plugin.worker.missing_weights import requiring_every_matrix
from vllm_gaudi.plugin.worker.unused_weights import excusing_unused
from vllm_gaudi.weights.packing import Packing

Weights = Iterable[tuple[str, Tensor]]
ReadWeights = Callable[..., Iterator[tuple[str, Tensor]]]
QUEUED_BYTES = 256 << 20  # of the checkpoint, between two waits for the card


def load_weights(
    config: VllmConfig, model_config: ModelConfig, device: Device, settings: Settings, weights: Weights | None = None
) -> nn.Module:
    """`model_config` is the config's own, unless this is a drafter's head."""
    register_moe()
    register_latent(is_sparse=hasattr(config.model_config.hf_text_config, "index_topk"))
    loader: Any = get_model_loader(config.load_config)  # only some loaders have all that is wrapped here
    if weights is not None:
        loader = DefaultModelLoader(LoadConfig())
        loader.get_all_weights = lambda *args, **kwargs: iter(weights)
    is_target = model_config is config.model_config
    if config.load_config.load_format != "dummy":
        loader.load_weights = requiring_every_matrix(loader.load_weights, is_drafter=not is_target)
    if quant_config := cast(Served | None, config.quant_config):
        quant_config.loading = _loading(config, device, settings)
        loader.enable_weights_track = True  # for quantized models, vLLM would let a missing norm pass
        promised = is_target and bool(getattr(quant_config, "kv_cache_scheme", None))  # a head is seldom calibrated
        loader.load_weights = _with_latent_scales(loader.load_weights, quant_config, promised)
    loader.load_weights = _with_refusals(loader.load_weights)
    if hasattr(loader, "get_all_weights"):
        loader.get_all_weights = _with_bounded_queue(loader.get_all_weights, device)
    if hasattr(loader, "track_weights_loading"):
        loader.track_weights_loading = excusing_unused(loader.track_weights_loading)
    with refusing_unbuildable_layers():
        model = loader.load_model(vllm_config=config, model_config=model_config).requires_grad_(False)
    for weight in model.parameters():
        if isinstance(weight, BasevLLMParameter):  # needed only to load, it runs Python on every touch of a launch
            weight.__class__ = nn.Parameter  # type: ignore[assignment]
    return model


def _loading(config: VllmConfig, device: Device, settings: Settings) -> Loading:
    packing = Packing(
        device=device.type,
        dtype=dtype_of(config.model_config),
        stays_packed=isinstance(device, Card) and not settings.dequantize,
        fp8_limit=device.fp8_limit,
        int4_kernel=device.kernels.int4,
        mxfp4_kernel=device.kernels.mxfp4_moe,
        round_blocks_again=settings.round_blocks_again,
    )
    kernels = device.kernels
    return Loading(
        linear=replace(
            packing, fp8_kernel=kernels.fp8_gemm, block_kernel="product" if kernels.fp8_block_gemm else None
        ),
        experts=replace(
            packing,
            fp8_kernel=kernels.fp8_moe,
            block_kernel="experts" if kernels.fp8_block_moe else None,
            int4_experts=kernels.int4_moe,
            stacks=kernels.gathered_experts,
        ),
        dummy=config.load_config.load_format == "dummy",
    )


def _with_refusals(load: Callable[[nn.Module, ModelConfig], None]) -> Callable[..., None]:
    def load_or_refuse(model: nn.Module, model_config: ModelConfig) -> None:
        refuse_unknown_layers(model)
        refuse_replaced_loaders(model)
        _keep_pooler_unpacked(model)
        load(model, model_config)
        refuse_half_reordered(model)

    return load_or_refuse


def _with_latent_scales(
    load: Callable[[nn.Module, ModelConfig], None], quant_config: Served, promised: bool
) -> Callable[..., None]:
    def load_with_scales(model: nn.Module, model_config: ModelConfig) -> None:
        expect_cache_scales(model, partial(LatentScales, quant_config, promised and not quant_config.loading.dummy))
        load(model, model_config)

    return load_with_scales


def _keep_pooler_unpacked(model: nn.Module) -> None:
    """It runs on the host."""
    parts = parts_of(model.get_submodule("pooler")) if getattr(model, "is_pooling_model", False) else ()
    for layer in (layer for part in parts for layer in part.modules()):
        if isinstance(method := getattr(layer, "quant_method", None), QuantizedLinear):
            method.load_unpacked()


def _with_bounded_queue(read_weights: ReadWeights, device: Device) -> ReadWeights:
    """A card queues its copies, and each holds memory until it is done. Waiting for each would idle the host."""

    def read_and_wait(*args: object, **kwargs: object) -> Iterator[tuple[str, Tensor]]:
        queued = 0
        for name, weight in read_weights(*args, **kwargs):
            queued += weight.nbytes
            yield name, weight
            if queued >= QUEUED_BYTES:
                device.synchronize()
                queued = 0

    return read_and_wait
