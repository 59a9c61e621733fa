"""Judges generated tokens by transformers on the CPU, given the same history."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel
from vllm.outputs import CompletionOutput
from vllm.sampling_params import SamplingParams


class Reference:
    def __init__(self, model: PreTrainedModel, tolerance: float) -> None:
        """`tolerance` is how far apart two logits may be and still count as a tie."""
        self.model = model.eval()
        self.tolerance = tolerance

    @torch.no_grad()
    def embed(self, prompt: Sequence[int]) -> Tensor:
        return self.model.get_input_embeddings()(torch.tensor(prompt))

    @torch.no_grad()
    def logits(
        self, prompt: Sequence[int], output: Sequence[int], with_media: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """Gives [len(output), vocabulary], which is what each output token was picked from.

        `with_media` is from the processor.
        """
        inputs = {**(with_media or {}), "input_ids": torch.tensor([[*prompt, *output[:-1]]])}
        inputs.pop("attention_mask", None)
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(output) - 1))
        return self.model(**inputs, logits_to_keep=len(output)).logits[0, -len(output) :].float()

    def first_difference(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        completion: CompletionOutput,
        with_media: Mapping[str, Tensor] | None = None,
    ) -> str | None:
        """Describes the first token that the options could not have picked, or whose logprob is wrong."""
        output = list(completion.token_ids)
        if len(output) != params.max_tokens:
            return f"{len(output)} tokens instead of {params.max_tokens}"
        for place, (token, raw) in enumerate(zip(output, self.logits(prompt, output, with_media), strict=True)):
            scores = _with_options(raw, prompt, output[:place], params)
            floor = scores.topk(params.top_k if params.temperature else 1).values[-1]
            if not scores[token] >= floor - self.tolerance:
                gap = float(floor - scores[token])
                return f"token {place} is {token}, but the reference picks {int(scores.argmax())} ({gap:.3f} logits up)"
            if completion.logprobs:
                actual = completion.logprobs[place][token].logprob
                expected = float(raw.log_softmax(-1)[token])
                if not abs(actual - expected) <= self.tolerance:
                    return f"token {place} has logprob {actual:.3f}, but {expected:.3f} in the reference"
        return None


def _with_options(logits: Tensor, prompt: Sequence[int], output: list[int], params: SamplingParams) -> Tensor:
    scores = logits.clone()
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    if params.allowed_token_ids:
        scores[~torch.isin(torch.arange(len(scores)), torch.tensor(params.allowed_token_ids))] = -torch.inf
    for token in {*prompt, *output}:
        scores[token] *= params.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token in set(output):
        scores[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    return scores
