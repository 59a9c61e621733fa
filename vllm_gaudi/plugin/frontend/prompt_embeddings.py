"""Checks a request's prompt embeddings: as a file, before torch reads it, and as a tensor."""

import base64
import io
import zipfile

import torch
from vllm.config import ModelConfig
from vllm.v1.engine import EngineCoreRequest

from vllm_gaudi.plugin.compat.settled import dtype_of, present
from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.refusal import refusal

NAME = "prompt_embeds"


def check_saved(model: ModelConfig, encoded: bytes | str) -> None:
    """A small file can describe a huge tensor: by compression, as a sparse one, or with strides of 0."""
    try:
        file = io.BytesIO(base64.b64decode(encoded, validate=True))
        unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        file.seek(0)
        saved = torch.load(file, "cpu", weights_only=True) if unpacked <= limits.MAX_BODY_BYTES else None
    except Exception as error:
        raise refusal(NAME, f"must be what torch.save writes of a tensor, in base64 ({type(error).__name__})") from None
    if not isinstance(saved, torch.Tensor) or saved.layout != torch.strided or saved.is_nested or saved.is_meta:
        raise refusal(NAME, f"must be one plain tensor of at most {limits.MAX_BODY_BYTES} bytes")
    if saved.nbytes > unpacked or saved.numel() > model.max_model_len * model.get_inputs_embeds_size():
        raise refusal(NAME, "has more numbers than its file holds, or than the model's context")


def settle_embeddings(request: EngineCoreRequest, model: ModelConfig) -> None:
    """vLLM checks the size and the type only of those that come over HTTP."""
    embeddings = present(request.prompt_embeds)
    width = model.get_inputs_embeds_size()
    if embeddings.shape[1:] != (width,) or not embeddings.is_floating_point():
        raise refusal(NAME, f"must be floating-point numbers of the shape [tokens, {width}]")
    request.prompt_embeds = embeddings.detach().to(dtype_of(model)).contiguous()
    if not request.prompt_embeds.isfinite().all():
        raise refusal(NAME, f"must be finite in {dtype_of(model)}")
    ids, is_token = request.prompt_token_ids, request.prompt_is_token_ids
    if (ids is not None or is_token is not None) and not len(ids or ()) == len(is_token or ()) == len(embeddings):
        raise refusal(NAME, "can come with token ids only if prompt_is_token_ids says which is which, for each")
    if present(request.sampling_params).prompt_logprobs is not None:
        raise refusal("prompt_logprobs", "cannot be given for prompt_embeds, which have no tokens to score")
