"""Our sampler against vLLM's own, and our list of options against SamplingParams."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICES, ROOT, open_device
from tests.support.processes import isolated
from tests.support.sampling import Bench
from tests.support.toy import request

VOCABULARY = 40


def vllms_distribution(logits, prompt, output, options):
    from vllm.v1.sample.logits_processor import LogitsProcessors
    from vllm.v1.sample.logits_processor.builtin import MinPLogitsProcessor
    from vllm.v1.sample.metadata import SamplingMetadata
    from vllm.v1.sample.sampler import Sampler

    def one(name, default=None):
        return torch.tensor([options[name] or default or options[name]])

    min_p = SimpleNamespace(min_p_count=1, min_p=one("min_p")[:, None], is_argmax_invariant=lambda: True)
    min_p.apply = lambda scores: MinPLogitsProcessor.apply(min_p, scores)
    metadata = SamplingMetadata(
        temperature=one("temperature"),
        all_greedy=False,
        all_random=True,
        top_p=one("top_p") if options["top_p"] < 1 else None,
        top_k=one("top_k", VOCABULARY),
        generators={},
        max_num_logprobs=-1,
        no_penalties=False,
        prompt_token_ids=torch.tensor([prompt]),
        frequency_penalties=one("frequency_penalty"),
        presence_penalties=one("presence_penalty"),
        repetition_penalties=one("repetition_penalty"),
        output_token_ids=[output],
        allowed_token_ids_mask=~torch.isin(torch.arange(VOCABULARY), torch.tensor(options["allowed_token_ids"]))[None],
        bad_words_token_ids={0: options["bad_words"]},
        logitsprocs=LogitsProcessors([min_p]),
    )
    return Sampler("processed_logprobs")(logits[None].clone(), metadata).logprobs_tensors.logprobs[0].exp()


def compare_samplers(device_type):
    from vllm_gaudi.plugin import compat

    if compat.VERSION != "0.26.0":  # that sampler is gone; its successor needs Triton
        return None
    rng, compared = random.Random(0), 0
    torch.manual_seed(0)
    for _ in range(25):
        histories = [(rng.choices(range(VOCABULARY), k=5), rng.choices(range(4), k=rng.randrange(6))) for _ in range(8)]
        options = [
            {
                "temperature": rng.choice([0.3, 1.0, 1.7]),
                "top_k": rng.choice([0, 0, 1, 5, 39]),
                "top_p": rng.choice([1.0, rng.random(), 1e-6]),
                "min_p": rng.choice([0.0, 0.0, rng.random() / 3]),
                "frequency_penalty": rng.choice([0.0, rng.uniform(-2, 2)]),
                "presence_penalty": rng.choice([0.0, 1.0]),
                "repetition_penalty": rng.choice([1.0, 0.5, 2.0]),
                "allowed_token_ids": rng.sample(range(VOCABULARY), rng.choice([12, VOCABULARY])),
                "bad_words": [rng.choices(range(4), k=rng.randint(1, 3)) for _ in range(3)],
            }
            for _ in histories
        ]
        requests = [
            request(str(row), prompt + output, len(prompt), logprobs=VOCABULARY, **options[row])
            for row, (prompt, output) in enumerate(histories)
        ]
        bench = Bench(open_device(device_type), VOCABULARY, requests, processed=True)
        for _ in range(3):
            logits = 2 * torch.randn(8, VOCABULARY)
            logits[::2] = logits[::2].round()  # many ties
            result = bench.step(logits.numpy())
            for row, (prompt, output) in enumerate(histories):
                ours = np.zeros(VOCABULARY)
                ours[result.logprobs.token_ids[row]] = np.exp(result.logprobs.values[row])
                theirs = vllms_distribution(logits[row], prompt, output, options[row]).numpy()
                np.testing.assert_allclose(np.sort(ours), np.sort(theirs), atol=1e-5)
                # Where top-p cuts through equal tokens, vLLM's unstable sort leaves open which of them stay.
                if (swapped := abs(ours - theirs) > 1e-5).any():
                    assert options[row]["top_p"] < 1
                    np.testing.assert_allclose(np.maximum(ours, theirs)[swapped], ours[ours > 0].min(), atol=1e-5)
                    assert not np.minimum(ours, theirs)[swapped].any()
                output += result.token_ids[row]
                compared += 1
    return compared


def test_the_filtered_distribution_equals_vllms(device_type):
    compared = isolated(device_type, compare_samplers, device_type)
    if compared is None:
        pytest.skip("this vLLM has no sampler that runs without Triton")
    assert compared == 600


def fields():
    from vllm import SamplingParams

    from vllm_gaudi.plugin.frontend import request_options as ours

    classed = [*ours.RUNNER_FIELDS, *ours.FRONT_END_FIELDS, *ours.IGNORED_FIELDS, *ours.REFUSED_FIELDS]
    return classed, [name for name in SamplingParams.__struct_fields__ if not name.startswith("_")]


def test_every_field_of_sampling_params_is_classed_once_and_documented():
    classed, actual = isolated(DEVICES[0], fields)
    assert sorted(classed) == sorted(actual)
    page = (ROOT / "docs" / "request-options.md").read_text()
    assert [name for name in actual if f"`{name}`" not in page] == []
