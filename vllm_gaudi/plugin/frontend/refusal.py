"""Defines the error that vLLM answers with a 400."""

from vllm.exceptions import VLLMValidationError


def refusal(name: str, problem: str) -> VLLMValidationError:
    return VLLMValidationError(f"{name} {problem}.", parameter=name)
