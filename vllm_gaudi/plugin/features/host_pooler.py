"""Splits a model's pooler: the device reduces a text to one vector, and vLLM's code does the rest on the host."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear
from vllm.model_executor.layers.pooler import DispatchPooler, Pooler
from vllm.model_executor.layers.pooler.seqwise import CLSPool, LastPool, MeanPool, SequencePooler
from vllm.pooling_params import PoolingParams
from vllm.tasks import PoolingTask
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from vllm_gaudi.errors import StartupError, refuse_any
from vllm_gaudi.features.pooling.config import PoolingConfig, PoolingRequest, Reduction
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.features.saved_head import install_saved_head, saved_width
from vllm_gaudi.plugin.frontend.pooling_options import TOKEN_TASKS, second_text_of
from vllm_gaudi.plugin.platform.images import TEXT_ALONE
from vllm_gaudi.step.types import Request

_REDUCTIONS: dict[type, Reduction] = {CLSPool: Reduction.FIRST, LastPool: Reduction.LAST, MeanPool: Reduction.MEAN}


class HostPooler:
    """Each of vLLM's reductions leaves a text of one token as it is. So a reduced vector is given to it as one."""

    def __init__(self, pooler: Pooler, config: VllmConfig) -> None:
        self._pooler = pooler
        install_saved_head(pooler, config)
        self._saved_width = saved_width(config.model_config, "embed")
        self.tasks = tuple(sorted(pooler.get_supported_tasks()))
        by_task = {task: _reduction_of(pooler, task) for task in self.tasks}
        reduction = next(filter(None, by_task.values()), None)
        self._reduced_tasks = {task for task in self.tasks if reduction and by_task[task] is reduction}
        self.config = PoolingConfig(config.model_config.get_vocab_size(), reduction, self._finish)

        layers = [layer for part in parts_of(pooler) for layer in part.modules() if isinstance(layer, LinearBase)]
        is_split = not all(isinstance(layer, ReplicatedLinear) for layer in layers)
        refuse_any({"this model's pooler on several ranks": is_split and config.parallel_config.world_size > 1})
        for part in parts_of(pooler):
            _keep_inner_activation(part)
        for layer in layers:
            layer.to("cpu", layer.params_dtype)
        for part in parts_of(pooler):
            part.to("cpu")

    def require_whole_texts(self, config: VllmConfig, is_encoder: bool, takes_images: bool) -> None:
        """vLLM's defaults are right. It lets a user override them, and fails at the first text that is then cut."""
        scheduler = config.scheduler_config
        in_one_step = is_encoder or self.config.reduction in (Reduction.FIRST, Reduction.MEAN)
        # The scheduler ends a chunk before any image that the encoder cache has no room for yet.
        refuse_any({f"images where the first token or the mean is pooled {TEXT_ALONE}": in_one_step and takes_images})
        from_the_start = in_one_step or set(self.tasks) - self._reduced_tasks - set(TOKEN_TASKS)
        flags = {
            "--no-enable-chunked-prefill": in_one_step and scheduler.enable_chunked_prefill,
            "--long-prefill-token-threshold 0": in_one_step and scheduler.long_prefill_token_threshold,
            "--no-enable-prefix-caching": from_the_start and config.cache_config.enable_prefix_caching,
        }
        if needed := [flag for flag in flags if flags[flag]]:
            raise StartupError(f"This model's results depend on whole texts. Pass {' '.join(needed)}.")

    def to_pooling(self, params: PoolingParams) -> PoolingRequest:
        self._pooler.get_pooling_updates(present(params.task)).apply(params)
        return PoolingRequest(params.task not in self._reduced_tasks, second_text_of(params), params)

    @torch.inference_mode()
    def _finish(self, requests: Sequence[Request], states: Sequence[Tensor]) -> list[Tensor]:
        lengths = np.array([len(each) for each in states])
        params = [request.attachments[PoolingRequest].params for request in requests]
        token_ids = None
        if any(each.requires_token_ids for each in params):
            token_ids = pad_sequence([torch.from_numpy(request.token_ids) for request in requests], batch_first=True)
        metadata = PoolingMetadata(
            prompt_lens=torch.from_numpy(lengths),
            prompt_token_ids=token_ids,
            prompt_token_ids_cpu=token_ids,
            pooling_params=params,
            pooling_states=[PoolingStates() for _ in requests],
        )
        metadata.build_pooling_cursor(lengths, metadata.prompt_lens, torch.device("cpu"))
        results = self._pooler(hidden_states=torch.cat(tuple(states)), pooling_metadata=metadata)
        if self._saved_width:
            results = [
                result[: self._saved_width] if asked.task == "embed" and not asked.dimensions else result
                for result, asked in zip(results, params, strict=True)
            ]
        return [result.clone(memory_format=torch.contiguous_format) for result in results]  # a view would travel whole


def parts_of(pooler: nn.Module) -> Iterator[nn.Module]:
    """Gives the pooler, and those that it holds outside its modules."""
    yield pooler
    for inner in pooler.poolers_by_task.values() if isinstance(pooler, DispatchPooler) else ():
        yield from parts_of(inner)


def _keep_inner_activation(pooler: nn.Module) -> None:
    """A classifier may start with a pooler of its own, such as BERT's. Its tanh is part of the model.

    vLLM would leave it out for a request that wants raw scores, which would then be wrong.
    """
    if isinstance(pooler, SequencePooler) and isinstance(pooler.pooling, SequencePooler):
        head: Any = pooler.pooling.head  # it may be any function
        if head.activation is not None:
            project, activation = head.projector, head.activation
            head.activation = None
            head.projector = lambda vectors: activation(project(vectors))


def _reduction_of(pooler: nn.Module, task: PoolingTask) -> Reduction | None:
    """Gives None unless the task starts with one of vLLM's own reductions."""
    if isinstance(pooler, DispatchPooler) and type(pooler).forward is DispatchPooler.forward:
        return _reduction_of(pooler.poolers_by_task[task], task)
    if not (isinstance(pooler, SequencePooler) and type(pooler).forward is SequencePooler.forward):
        return None
    if isinstance(pooler.pooling, SequencePooler):
        return _reduction_of(pooler.pooling, task)
    return _REDUCTIONS.get(type(pooler.pooling))
