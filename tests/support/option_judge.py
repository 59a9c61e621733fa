"""Judges an answer against transformers' logits, with the request's options applied to them."""

import functools
import math

import torch

from tests.support.models import EOS, VOCABULARY, tiny

TIE = 2e-3
_ONLY_DRAW = {"temperature", "top_k", "top_p", "min_p", "seed", "n", "stop", "logprobs", "prompt_logprobs"}
LARGEST = 1e30  # an extreme penalty saturates in float32, and then all that it touches tie


@functools.cache
def _encode(word):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny("llama")[0]).encode(word, add_special_tokens=False)


def penalised(tokens, options, scores, history):
    counts = torch.tensor(history, dtype=torch.int64).bincount(minlength=VOCABULARY)
    seen = torch.isin(torch.arange(VOCABULARY), torch.tensor(tokens + history))
    penalty = torch.tensor(options.get("repetition_penalty", 1.0), dtype=torch.float64).float()
    factor = torch.where(seen, penalty, 1.0)
    scores = torch.where(scores > 0, scores / factor, scores * factor).clamp(-LARGEST, LARGEST)
    return scores - options.get("frequency_penalty", 0) * counts - options.get("presence_penalty", 0) * (counts > 0)


def constrained(tokens, options, scores, history):
    if options.keys() <= _ONLY_DRAW:
        return scores
    scores = scores.clone()
    for token, bias in options.get("logit_bias", {}).items():
        scores[int(token)] += bias
    scores = penalised(tokens, options, scores, history)
    banned = set(range(VOCABULARY)) - set(options.get("allowed_token_ids", range(VOCABULARY)))
    for *start, last in map(_encode, options.get("bad_words", ())):
        if not start or history[-len(start) :] == start:
            banned.add(last)
    if len(history) < options.get("min_tokens", 0):
        banned |= {EOS, *options.get("stop_token_ids", ())}
    scores[list(banned)] = -math.inf
    return scores


def lowest_kept(scores, options):
    """The lowest score that min_p, top_k and top_p leave in the draw."""
    temperature = options.get("temperature", 0)
    if temperature == 0:
        return float(scores.max())
    ranked = scores.double().sort(descending=True).values
    weights = ((ranked - ranked[0]) / temperature).exp()
    weights = weights[(weights >= options.get("min_p", 0)) & ranked.isfinite()][: options.get("top_k")]
    mass_before = (weights.cumsum(0) - weights) / weights.sum()
    return float(ranked[int((mass_before <= options.get("top_p", 1)).sum()) - 1])


class OptionJudge:
    """One draw shows only that its token was possible. All draws together show whether the odds were right."""

    def __init__(self, tie=TIE):
        self.tie = tie
        self.excess = 0.0
        self.variance = 0.0

    def assert_answer(self, judge, tokens, count, options, output):
        self._assert_length(count, options, output)
        for place, raw in enumerate(judge.logits([*tokens, *output[:-1]])[len(tokens) - 1 :]):
            scores = constrained(tokens, options, raw, output[:place])
            floor = lowest_kept(scores, options) - self.tie
            assert float(scores[output[place]]) >= floor, f"token {place} of {output} under {options}"
            if options.get("temperature", 0) > 0.1 and "repetition_penalty" not in options:
                self._count_draw(scores, floor, options["temperature"], output[place])

    def assert_odds(self):
        """The drawn tokens' logprobs add up to what is expected, within four standard deviations."""
        assert self.variance > 0
        assert abs(self.excess) < 4 * math.sqrt(self.variance)

    def _count_draw(self, scores, floor, temperature, token):
        kept = scores.double() >= floor
        logprobs = (scores.double().masked_fill(~kept, -math.inf) / temperature).log_softmax(0)
        odds = logprobs[kept].exp()
        mean = (odds * logprobs[kept]).sum()
        self.excess += float(logprobs[token] - mean)
        self.variance += float((odds * (logprobs[kept] - mean) ** 2).sum())

    def _assert_length(self, count, options, output):
        enders = set(options.get("stop_token_ids", ()))
        for stop in options.get("stop", ()):
            (token,) = _encode(stop)
            enders.add(token)
        if not options.get("ignore_eos", True):
            enders.add(EOS)
        assert not enders & set(output[options.get("min_tokens", 0) : -1]), (options, output)
        assert len(output) == count or (len(output) < count and output[-1] in enders), (options, output)
