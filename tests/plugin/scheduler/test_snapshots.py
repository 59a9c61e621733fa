"""The prefix cache of models with state layers: what hits, and that a hit changes no answer."""

import random

import pytest

from tests.support.devices import DEVICES
from tests.support.families import HYBRID, flags_of
from tests.support.heads import head
from tests.support.models import tiny
from tests.support.offline import EAGER, assert_answers, assert_rounds_like_transformers, open_llm, worker_of
from tests.support.processes import isolated
from tests.support.server import prompt
from tests.support.speculation import NGRAMS
from tests.support.stepping import Job, read_result, run_jobs
from vllm_gaudi.plugin.compat import ON_0_26
from vllm_gaudi.plugin.scheduler.snapshot_table import SnapshotTable

slow = pytest.mark.slow
BLOCK = 16
FIRST_TURN = prompt(45)
SYSTEM = prompt(50, "system")
ASKED = [  # each prompt, and the tokens that it should find in the cache
    (FIRST_TURN, 0),
    (FIRST_TURN + prompt(35, 1), 32),
    (FIRST_TURN + prompt(35, 1) + [7], 80),  # which leaves it a single token
    (FIRST_TURN + prompt(35, 1), 64),  # a prompt that ends with its block must still compute a token
    (FIRST_TURN + prompt(35, 1)[:-3] + prompt(20, 2), 64),  # the template has dropped the last turn's end
    (SYSTEM + prompt(45, 3), 0),
    (SYSTEM + prompt(45, 4), 0),
    (SYSTEM + prompt(45, 5), 48),
]


def ask(llm, tokens):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    (result,) = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    return read_result(result), result.num_cached_tokens


def ask_in_turn(folder, **options):
    llm = open_llm(folder, **options)
    at_ready = llm.collective_rpc("compiled")
    answers, hits = zip(*(ask(llm, tokens) for tokens, _ in ASKED), strict=True)
    assert llm.reset_prefix_cache()
    hits_after_reset = [ask(llm, SYSTEM + prompt(45, seed))[1] for seed in (6, 7)]
    assert hits_after_reset == [0, 0]  # the second finds the first one's blocks, and must not use an old snapshot
    assert options.get("enforce_eager") or llm.collective_rpc("compiled") == at_ready
    llm.llm_engine.engine_core.shutdown()
    return answers, list(hits)


def check_turns(device_type, name, changes=(), **options):
    folder, judge = tiny(name, **dict(changes))
    answers, hits = isolated(device_type, ask_in_turn, folder, **flags_of(name), **options)
    assert_answers(judge, answers)
    assert hits == [hit for _, hit in ASKED]


def test_turns_and_system_prompts_hit():
    check_turns(DEVICES[-1], "granite4", **EAGER)


@slow
@pytest.mark.parametrize("name", HYBRID)
def test_the_same_for_every_state_layer(name):
    check_turns(DEVICES[0], name, **EAGER)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"enable_chunked_prefill": False, "max_num_batched_tokens": 128},
        {"speculative_config": NGRAMS},
        {"disable_chunked_mm_input": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_same_beside_other_options(options):
    check_turns(DEVICES[-1], "qwen3_next", **options, **EAGER)


@slow
def test_the_same_in_a_pipeline_whose_last_stage_has_no_state():
    changes = {"num_hidden_layers": 4, "layer_types": ("linear_attention", *["full_attention"] * 3)}
    check_turns(DEVICES[0], "qwen3_next", changes, pipeline_parallel_size=2, **EAGER)


@slow
def test_hits_in_bfloat16(device_type):
    folder, judge = tiny("granite4")
    answers, hits = isolated(device_type, ask_in_turn, folder, dtype="bfloat16", **EAGER)
    assert_rounds_like_transformers(judge, "bfloat16", answers)
    assert hits == [hit for _, hit in ASKED]


@slow
def test_hits_beside_a_compiled_mtp_head():
    own = head("qwen3_5")
    answers, hits = isolated(DEVICES[-1], ask_in_turn, own.folder, speculative_config=own.asked, **own.flags)
    assert_answers(own.judge, answers)
    # The head has read the token after each block, so vLLM gives up a block, or wants that token to match too.
    assert hits == ([0, 16, 64, 48, 48, 0, 0, 32] if ON_0_26 else [0, 32, 64, 64, 64, 0, 0, 48])


def crowd(folder, **options):
    """Prompts that part from each other at any place arrive at any step, with too few blocks and snapshots for all."""
    llm = open_llm(folder, num_gpu_blocks_override=13, disable_log_stats=False, **options)
    rng = random.Random(0)
    stems = [prompt(100, seed) for seed in range(3)]

    def job():
        tokens = rng.choice(stems)[: rng.choice([16, 33, 48, 64, 97])] + prompt(rng.choice([0, 1, 15]), rng.random())
        return Job(rng.randrange(25), {"prompt_token_ids": tokens})

    answers = []
    for _ in range(4):
        llm.llm_engine.add_request("cancelled", job().prompt, llm.get_default_sampling_params())
        llm.llm_engine.step()
        llm.llm_engine.abort_request(["cancelled"])
        answers += run_jobs(llm, [job() for _ in range(12)])
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return answers, worker_of(llm).count_snapshots(), counts["vllm:prefix_cache_hits"], counts["vllm:num_preemptions"]


@pytest.mark.parametrize("options", [{}, pytest.param({"speculative_config": NGRAMS}, marks=slow)], ids=["", "drafts"])
def test_a_crowd_with_few_snapshots(options):
    folder, judge = tiny("qwen3_next")
    env = {**EAGER["env"], "VLLM_GAUDI_SNAPSHOT_SHARE": "0.05"}
    options = {"enforce_eager": True, "kv_cache_memory_bytes": 300_000, **options}
    answers, snapshots, hit_tokens, preemptions = isolated(DEVICES[0], crowd, folder, env=env, **options)
    assert_answers(judge, answers)
    assert 1 < snapshots < 8
    assert hit_tokens > 20 * BLOCK
    assert preemptions


def test_no_step_writes_a_snapshot_that_it_reads_or_has_written():
    table = SnapshotTable(2)
    first, second = table.save("a"), table.save("b")
    assert table.save("c") is None
    table.begin_step()
    assert table.load("a") == first
    assert table.save("c") == second
    assert table.save("d") is None


def test_conversations_need_one_snapshot_each_and_a_shared_one_outlives_them():
    conversations = range(5)
    table = SnapshotTable(len(conversations) + 2)
    table.save("system")
    for turn in range(6):
        for conversation in conversations:
            table.begin_step()
            table.load("system")
            if turn:
                table.load((conversation, turn - 1))
            assert table.save((conversation, turn))
