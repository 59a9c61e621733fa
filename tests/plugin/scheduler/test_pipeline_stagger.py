"""Three stages."""

import re

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, generate, open_llm
from tests.support.processes import isolated
from tests.support.server import Server, prompt, together

PATTERN = "(ab|cd){8}"


def test_a_grammar_sees_each_token_in_time_beside_other_requests():
    model = tiny("llama", num_hidden_layers=3)
    with Server(DEVICES[0], "--pipeline-parallel-size 3 --enforce-eager", model, EAGER["env"]) as server:
        assert server.ask_workers("takes_part_in_sending_tokens") == ["True", "False", "True"]  # or a card would hang
        options = {"structured_outputs": {"regex": PATTERN}, "ignore_eos": False}
        jobs = [lambda text=text: server.complete(text, 20, **options)["text"] for text in ("one", "two", "three")]
        *texts, _ = together(
            lambda job: job(), [*jobs, lambda: server.assert_right([(prompt(200), 9), (prompt(3), 9)])]
        )
    assert all(re.fullmatch(PATTERN, text) for text in texts), texts


def note_plans(folder, **options):
    """For each step that is planned, its requests, and the steps that are in flight before it."""
    llm = open_llm(folder, pipeline_parallel_size=3, max_num_seqs=6, **options)
    core = llm.llm_engine.engine_core.engine_core
    schedule = core.scheduler.schedule
    plans = []

    def noting(*args, **kwargs):
        plan = schedule(*args, **kwargs)
        plans.append((set(plan.num_scheduled_tokens), len(core.batch_queue)))
        return plan

    core.scheduler.schedule = noting
    generate(llm, [prompt(24, seed) for seed in range(6)], max_tokens=20)  # two prompts fill a step
    core.shutdown()
    return plans


def test_each_stage_has_requests_of_its_own():
    plans = isolated(DEVICES[0], note_plans, tiny("llama", num_hidden_layers=3)[0], **EAGER)[10:40]
    for first in range(len(plans) - 2):
        in_the_stages = [requests for requests, _ in plans[first : first + 3]]
        assert all(in_the_stages)
        assert sum(map(len, in_the_stages)) == len(set.union(*in_the_stages)) == 6
    assert {in_flight for _, in_flight in plans} == {3}
