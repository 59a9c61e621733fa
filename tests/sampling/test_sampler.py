import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from tests.support.devices import load_bridge, needs_standin
from tests.support.sampling import Bench
from tests.support.toy import request
from vllm_gaudi.ops.noise import exponential_from_bits
from vllm_gaudi.ops.sampling import candidates, draw
from vllm_gaudi.step.types import GrammarMask

FALLING = np.array([3.0, 2.0, 1.0, 0.0, -1.0, -2.0])


def generate(device, steps, tokens=(5,), prompt_length=None, **options):
    bench = Bench(device, 6, [request("a", tokens, prompt_length, **options), request("plain", [5])])
    both = [bench.tokens([FALLING, FALLING]) for _ in range(steps)]
    assert [plain for _, plain in both] == [0] * steps
    return [token for token, _ in both]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 1.2}, [0, 1, 0, 2, 1]),
        ({"repetition_penalty": 4.0, "tokens": [1]}, [0, 2, 0, 0, 0]),
        ({"repetition_penalty": 1e-300, "tokens": [2]}, [2, 2, 2, 2, 2]),
        ({"logit_bias": {4: 4.5}}, [4, 4, 4, 4, 4]),
        ({"allowed_token_ids": [2, 3]}, [2, 2, 2, 2, 2]),
        ({"min_tokens": 3, "stop_token_ids": [0, 10**9]}, [1, 1, 1, 0, 0]),
        ({"bad_words": [[0]]}, [1, 1, 1, 1, 1]),
        ({"bad_words": [[0, 0, 0], [1, 0]]}, [0, 0, 1, 1, 1]),
        ({"bad_words": [[5, 0]]}, [0, 0, 0, 0, 0]),  # the prompt is no part of a bad word
    ],
)
def test_options_count_the_token_in_flight_and_survive_preemption(device, options, expected):
    assert generate(device, 5, **options) == expected
    prompt = options.get("tokens", [5])
    for done in (1, 2, 4):
        resumed = {**options, "tokens": prompt + expected[:done], "prompt_length": len(prompt)}
        assert generate(device, 5 - done, **resumed) == expected[done:]


def test_a_seed_fixes_the_tokens_whatever_the_row_or_resumption(device):
    tokens = generate(device, 30, temperature=2.0, seed=7)
    crowd = Bench(
        device,
        6,
        [request("x", [1], temperature=1.0, top_p=0.5, presence_penalty=1), request("a", [5], temperature=2.0, seed=7)],
    )
    assert [crowd.tokens([FALLING, FALLING])[1] for _ in range(30)] == tokens
    assert generate(device, 20, [5, *tokens[:10]], 1, temperature=2.0, seed=7) == tokens[10:]
    assert generate(device, 30, temperature=2.0, seed=8) != tokens


@pytest.mark.parametrize(
    ("options", "kept"), [({}, 6), ({"top_k": 3}, 3), ({"top_p": 0.8}, 3), ({"min_p": 0.1}, 4), ({"top_k": 10**18}, 6)]
)
def test_draws_follow_the_filtered_distribution(device, options, kept):
    bench = Bench(device, 6, [request(str(n), [0], temperature=1.5, **options) for n in range(200)])
    draws = np.array([bench.tokens([FALLING] * 200) for _ in range(30)])
    odds = np.exp(FALLING[:kept] / 1.5)
    odds /= odds.sum()
    assert draws.max() == kept - 1
    assert chisquare(np.bincount(draws.ravel()), odds * draws.size).pvalue > 1e-3
    # Neither a request's successive draws nor neighbours' draws depend on each other.
    for first, second in ((draws[::2], draws[1::2]), (draws[:, ::2], draws[:, 1::2])):
        pairs = np.bincount((first * kept + second).ravel(), minlength=kept * kept)
        assert chisquare(pairs, np.outer(odds, odds).ravel() * first.size).pvalue > 1e-3


def test_a_long_tail_of_unlikely_tokens_gets_its_share():
    keys = torch.randint(-(2**31), 2**31, (600, 2), generator=torch.Generator().manual_seed(0)).int()
    logits = torch.zeros(20_001)
    logits[0] = np.log(20_000)  # as likely as all the others together
    wins = sum(int((draw(logits.expand(100, -1), part, torch.zeros(100))[0] == 0).sum()) for part in keys.split(100))
    assert abs(wins - 300) < 40


def test_a_grammar_masks_only_its_own_request(device):
    bench = Bench(device, 40, [request(name, [0]) for name in "abc"])
    masks = np.array([[1 << 5, 0], [0, 1 << 2], [-(2**31), 0]], np.int32)
    assert bench.tokens(np.tile(-np.arange(40.0), (3, 1)), GrammarMask(["c", "gone", "a"], masks)) == [31, 0, 5]


@pytest.mark.parametrize(
    "options", [{"min_tokens": 5, "stop_token_ids": [3]}, {"allowed_token_ids": [1]}, {"bad_words": [[3]]}]
)
def test_a_grammar_wins_over_an_option_that_would_leave_it_no_token(device, options):
    bench = Bench(device, 6, [request("a", [0], **options)])
    assert bench.tokens([FALLING], GrammarMask(["a"], np.array([[1 << 3]], np.int32))) == [3]


def test_only_the_options_that_leave_a_grammar_no_token_give_way(device):
    asked = request("a", [0], allowed_token_ids=[0], bad_words=[[1, 1]], min_tokens=5, stop_token_ids=[2], logprobs=0)
    bench = Bench(device, 6, [asked])
    grammar = GrammarMask(["a"], np.array([[0b01110]], np.int32))
    first = bench.step([FALLING], grammar)
    assert first.token_ids == [[1]]
    assert bench.tokens([FALLING], grammar) == [3]
    assert first.logprobs.values[0, 0] == pytest.approx(torch.tensor(FALLING[1:4]).log_softmax(0)[0])


@pytest.mark.parametrize("overflow", [np.inf, np.nan])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.5}])
def test_logits_that_overflow_still_obey_a_grammar_and_the_allowed_tokens(device, overflow, options):
    bench = Bench(device, 6, [request("a", [0], allowed_token_ids=[3, 4], **options), request("b", [0], **options)])
    logits = [overflow, 1, 2, overflow, 1, 0]
    assert bench.tokens([logits, logits], GrammarMask(["b"], np.array([[0b11000]], np.int32))) == [3, 3]


def test_penalties_are_equal_to_the_bit_after_preemption(device):
    def scores(output, steps):
        options = {"frequency_penalty": 0.3, "presence_penalty": 0.7, "logit_bias": {2: 90}, "logprobs": 6}
        bench = Bench(device, 6, [request("a", [5, *output], 1, **options)], processed=True, normalize=False)
        return [bench.step([FALLING]) for _ in range(steps)][-1].logprobs.values

    assert scores([], 41)[0, 0] == pytest.approx(1 + 90 - 0.7 - 40 * 0.3, abs=1e-4)
    assert np.array_equal(scores([], 41), scores([2] * 35, 6))


@pytest.mark.parametrize("vocabulary", [2, 3, 64, 67, 1000])
def test_the_candidates_are_those_of_a_plain_loop(vocabulary):
    rng = np.random.default_rng(vocabulary)
    for _ in range(60):
        logits = rng.normal(0, 2, vocabulary).round(rng.choice([0, 3])).astype(np.float32)
        logits[1:][rng.random(vocabulary - 1) < 0.2] = -np.inf
        temperature = rng.choice([0.3, 1.5])
        min_p = rng.choice([0, rng.random() / 9])
        top_k = rng.choice([vocabulary, rng.integers(1, vocabulary + 1)])
        top_p = rng.choice([1, rng.random(), 1e-9])

        odds = np.exp(logits.astype(np.float64) / temperature)
        odds *= (odds >= min_p * odds.max()) & (odds >= np.sort(odds)[-top_k])
        expected = []
        for token in np.argsort(-odds, kind="stable")[: np.count_nonzero(odds)]:
            if top_p == 1 or odds[expected].sum() < top_p * odds.sum():
                expected.append(token)
        limits = (torch.tensor([[limit]], dtype=torch.float32) for limit in (temperature, min_p, top_k, top_p))
        kept = candidates(torch.from_numpy(logits)[None], *limits)[0].numpy() & (logits > -np.inf)
        assert sorted(expected) == kept.nonzero()[0].tolist()


def test_every_token_of_an_uneven_vocabulary_is_drawn_as_often_as_it_should_be():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(301, generator=generator) / 2
    keys = torch.randint(-(2**31), 2**31, (200, 2), generator=generator).int()
    draws = torch.cat([draw(logits.expand(200, -1), keys, torch.full((200,), position))[0] for position in range(300)])
    odds = logits.double().softmax(0).numpy()
    assert chisquare(draws.flatten().bincount(minlength=301), odds * len(draws)).pvalue > 1e-3


def test_the_noise_is_precise_at_both_ends():
    bits = torch.tensor([1 << power for power in range(31)] + [2**31 - 2**14]).int()
    expected = -(-bits.double() / 2**31).log1p()
    torch.testing.assert_close(exponential_from_bits(bits).double(), expected, rtol=1e-4, atol=0)
    extremes = exponential_from_bits(torch.tensor([0, -1, -(2**31)]).int())
    assert ((extremes > 0) & extremes.isfinite()).all()


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_logprob_modes(device, processed, normalize):
    asked = request("a", [0], logit_bias={2: 5.0}, logprobs=2)
    report = Bench(device, 6, [asked], processed=processed, normalize=normalize).step([FALLING]).logprobs
    scores = torch.tensor(FALLING) + 5 * processed * (torch.arange(6) == 2)
    scores = scores.log_softmax(0) if normalize else scores
    assert report.token_ids.tolist() == [[2, 2, 0] if processed else [2, 0, 1]]
    assert report.ranks.tolist() == [1 if processed else 3]
    np.testing.assert_allclose(report.values[0], scores[report.token_ids[0]], atol=1e-5)


@needs_standin
def test_no_option_makes_the_host_wait(card):
    options = {"temperature": 1.0, "top_p": 0.5, "frequency_penalty": 1.0, "bad_words": [[1, 2]], "logprobs": 2}
    bench = Bench(card, 6, [request("a", [0], **options)])
    with load_bridge()._compile.recording() as record:
        bench.launch([FALLING])
        bench.launch([FALLING])
    assert record.events.count("D") == 2
    assert not {"w", "S"} & set(record.events)
