"""Finds out whether a model in transformers' own code does more with an image than put it in its tokens' place.

vLLM runs that code's tower and its text model, but not what lies between them. Ovis2 would silently lose the embeddings
that it gives the marks around an image.
"""

import contextlib
import inspect
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm.inputs import MultiModalInput

from vllm_gaudi.plugin.towers.whole import Sample, as_batch, positions_of

_OF_ANY_PROMPT = {"inputs_embeds", "attention_mask", "position_ids", "cache_position", "token_type_ids"}


class _Arrived(Exception):
    """It ends a pass at the text model."""


def joins_plainly(model: Any, prompt: MultiModalInput, device: str) -> bool:
    """`prompt` has one image."""
    (place,) = prompt["mm_placeholders"]["image"]
    inputs = as_batch(Sample.of(prompt).data, device)
    ids = torch.tensor(prompt["prompt_token_ids"]).to(device)
    is_image = torch.zeros(len(ids), dtype=torch.bool)
    is_image[positions_of(place)] = True

    expected = model.embed_input_ids(torch.where(is_image.to(device), 0, ids)).cpu()
    (embeddings,) = model.embed_multimodal(**inputs)
    expected[is_image] = embeddings.cpu().to(expected.dtype).view(-1, expected.shape[1])

    taken = inspect.signature(model.model.forward).parameters
    given = _given_to_text_model(
        model.model, input_ids=ids[None], **{name: inputs[name] for name in inputs.keys() & taken}
    )
    return given.keys() <= _OF_ANY_PROMPT and torch.allclose(given["inputs_embeds"][0].cpu(), expected, 1e-2, 1e-4)


def _given_to_text_model(whole: Any, **inputs: object) -> dict[str, Any]:
    given = {}

    def stop(**kwargs: Any) -> None:
        given.update({name: value for name, value in kwargs.items() if isinstance(value, Tensor | list)})
        raise _Arrived

    with mock.patch.object(whole.get_decoder(), "forward", stop), contextlib.suppress(_Arrived):
        whole(**inputs, use_cache=False)
    return given
