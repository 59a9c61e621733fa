"""Each kind of drafter through vLLM's engine. Equal tokens cannot reveal a broken one, so these judge the drafts."""

import pytest

from tests.support.devices import DEVICES
from tests.support.heads import HEADS, HYBRID_HEADS, head
from tests.support.models import tiny
from tests.support.offline import (
    EAGER,
    PROMPTS,
    answer_under_pressure,
    assert_answers,
    assert_rounds_like,
    assert_rounds_like_transformers,
    generate,
    open_llm,
)
from tests.support.processes import Child, isolated
from tests.support.quantized import RoundingJudge, assert_like_twin, quantized, rewritten
from tests.support.speculation import NGRAMS, by_model

slow = pytest.mark.slow


def drafts_at_each_step(folder, **options):
    """(tokens, the drafts after them), as a scheduler without the delay is told them. Round two hits the cache."""
    llm = open_llm(folder, async_scheduling=False, **options)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    schedule = scheduler.schedule
    seen = []

    def note_and_schedule(*arguments, **others):
        drafted = [request for request in scheduler.running if request.spec_token_ids]
        seen.extend((list(request.all_token_ids), list(request.spec_token_ids)) for request in drafted)
        return schedule(*arguments, **others)

    scheduler.schedule = note_and_schedule
    answers = generate(llm, logprobs=0) + generate(llm, [[*PROMPTS[6][:length], 7] for length in (64, 80)], logprobs=0)
    llm.collective_rpc("compiled")
    llm.llm_engine.engine_core.shutdown()
    return answers, seen


def check_head(device_type, method, **options):
    own = head(method)
    options = {**own.flags, **options}
    answers, seen = isolated(device_type, drafts_at_each_step, own.folder, speculative_config=own.asked, **options)
    assert_answers(own.judge, answers)
    assert len(seen) > 80
    for tokens, drafts in seen:
        own.assert_drafts(tokens, drafts)


@pytest.mark.parametrize("method", HEADS)
@pytest.mark.cpu_too("eagle3")
def test_a_heads_drafts_are_those_of_a_plain_loop(device_type, method):
    check_head(device_type, method, **EAGER)


@pytest.mark.parametrize(
    "name", ["qwen3_next", *(pytest.param(name, marks=slow) for name in ("qwen3_5", "qwen3_5_moe"))]
)
def test_the_same_beside_state_layers(name):
    check_head(DEVICES[0], name, **EAGER)


@slow
@pytest.mark.parametrize("method", [*HEADS, *HYBRID_HEADS])
def test_a_head_on_two_ranks(method):
    check_head(DEVICES[-1], method, tensor_parallel_size=2, **EAGER)


@slow
@pytest.mark.parametrize("method", HEADS)
def test_a_compiled_head_drafts_alike(device_type, method):
    check_head(device_type, method)


@pytest.mark.parametrize("method", [pytest.param("eagle", marks=slow), "eagle3", pytest.param("mtp", marks=slow)])
def test_a_compiled_head_under_the_delay(method):
    own = head(method)
    session = isolated(DEVICES[-1], answer_under_pressure, own.folder, speculative_config=own.asked)
    assert_answers(own.judge, session.answers)
    session.assert_served_compiled()


def acceptance(folder, **options):
    """The answers, and the share of the drafts that were accepted: greedy, and at temperature 1."""
    llm = open_llm(folder, disable_log_stats=False, **options)
    at_ready = llm.collective_rpc("compiled")
    answers = []
    shares = []
    before = (0, 0)
    for temperature in (0, 1):
        answers.append(generate(llm, temperature=temperature, logprobs=0))
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
        now = (counts["vllm:spec_decode_num_accepted_tokens"], counts["vllm:spec_decode_num_draft_tokens"])
        shares.append((now[0] - before[0]) / (now[1] - before[1]))
        before = now
    at_end = llm.collective_rpc("compiled")
    if not options.get("enforce_eager"):
        assert at_ready[0]["graphs"] > 0
        assert at_end == at_ready
    llm.llm_engine.engine_core.shutdown()
    return *answers, shares


def check_own_drafts(device_type, name, **options):
    folder, judge = tiny(name)
    options = {"speculative_config": by_model(folder), "async_scheduling": True, **options}
    greedy, drawn, shares = isolated(device_type, acceptance, folder, **options)
    assert_answers(judge, greedy)
    assert_answers(judge, drawn, greedy=False)
    assert min(shares) >= 0.95


def test_the_target_as_its_own_draft_model_is_accepted(device_type):
    check_own_drafts(device_type, "llama", **(EAGER if device_type == "hpu" else {}))


@slow
def test_the_same_compiled_on_a_card():
    check_own_drafts(DEVICES[-1], "llama")


@slow
@pytest.mark.parametrize("name", ["gemma2", "gpt2", "llama4", "deepseek_v2", "gpt_oss", "gemma4_e4b"])
def test_the_same_with_other_layers(device_type, name):
    check_own_drafts(device_type, name, **EAGER)


def test_the_same_on_two_ranks():
    check_own_drafts(DEVICES[-1], "mixtral", tensor_parallel_size=2, **EAGER)


def with_ngrams(device_type, folder, **options):
    return isolated(device_type, answer_under_pressure, folder, speculative_config=NGRAMS, **EAGER, **options).answers


def test_ngrams_with_windows_and_sinks(device_type):
    folder, judge = tiny("gpt_oss")
    assert_answers(judge, with_ngrams(device_type, folder))


def test_ngrams_in_bfloat16(device_type):
    folder, judge = tiny("llama")
    assert_rounds_like_transformers(judge, "bfloat16", with_ngrams(device_type, folder, dtype="bfloat16"))


@pytest.mark.parametrize("scheme", ["fp8-dynamic", pytest.param("awq", marks=slow)])
def test_a_quantized_draft_model_for_a_quantized_target(scheme):
    folder, twin = quantized("llama", scheme)
    options = {"speculative_config": by_model(folder), "async_scheduling": True, **EAGER}
    greedy, _, shares = isolated(DEVICES[-1], acceptance, folder, **options)
    assert_like_twin(twin, greedy, scheme, rounds_inputs=DEVICES[-1] == "hpu")
    assert min(shares) >= 0.9


@slow
def test_ngrams_with_an_fp8_cache(device_type):
    folder, judge = tiny("llama")
    assert_rounds_like(judge, RoundingJudge(judge), with_ngrams(device_type, folder, kv_cache_dtype="fp8"))


def test_a_drafter_of_shorter_reach_stops_drafting_there(device_type):
    folder, judge = tiny("gpt2")
    asked = by_model(tiny("gpt2", max_position_embeddings=40)[0])
    options = {"speculative_config": asked, "async_scheduling": True, **EAGER}
    assert_answers(judge, isolated(device_type, answer_under_pressure, folder, **options).answers)


def deepseek_without_mtp():
    return rewritten(tiny("deepseek_v3")[0], None, num_nextn_predict_layers=0)


def eagle_with(method="eagle", change=None, **config):
    own = head(method)
    return own.folder, {**own.asked, "model": rewritten(own.own_folder, change, **config)}


@pytest.mark.parametrize(
    ("pairing", "named"),
    [
        (lambda: (tiny("llama")[0], by_model(tiny("lfm2")[0])), "a drafter with state layers"),
        (lambda: (tiny("llama")[0], by_model(tiny("llama", vocab_size=320)[0])), "the same vocabulary size"),
        (lambda: (tiny("deepseek_v3")[0], by_model(deepseek_without_mtp())), "without MTP layers"),
        (lambda: eagle_with(hidden_size=64), "hidden size of 64"),
        (lambda: eagle_with(vocab_size=320), "vocabulary of 320"),
        (lambda: eagle_with(change=lambda tensors: tensors.pop("fc.weight")), "fc.weight"),
        (lambda: eagle_with("eagle3", change=lambda tensors: tensors.pop("lm_head.weight")), "no weights for lm_head"),
        (lambda: eagle_with("eagle3", eagle_config={"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}), "has 4"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(pairing, named):
    folder, asked = pairing()
    with Child(DEVICES[0], generate_once, folder, speculative_config=asked, **EAGER) as child:
        child.assert_refused(named)


def generate_once(folder, **options):
    return generate(open_llm(folder, **options), PROMPTS[:1])
