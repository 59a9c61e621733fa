"""Enforces a required or named tool call in a chat with GPT-OSS. vLLM leaves it to the model."""

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.structural_tag_registry import get_model_structural_tag
from xgrammar.structural_tag import TagsWithSeparatorFormat

from vllm_gaudi.plugin.compat.settled import of_type, present
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.renderers.online_renderer:OnlineRenderer._make_request_with_harmony")
def render(
    original: Original, renderer: object, request: ChatCompletionRequest, *args: object, **kwargs: object
) -> object:
    if request.tools and request.tool_choice not in (None, "none", "auto"):
        tag = present(get_model_structural_tag("harmony", request.tools, request.tool_choice, reasoning=False))
        of_type(tag.format, TagsWithSeparatorFormat).at_least_one = True
        request.structured_outputs = StructuredOutputsParams(structural_tag=tag.model_dump_json())
        request.response_format = None
        request._grammar_from_tool_parser = True  # or the grammar would wait for the final channel
    return original(renderer, request, *args, **kwargs)
