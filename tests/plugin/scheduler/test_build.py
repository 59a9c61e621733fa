from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, assert_answers, generate, open_llm
from tests.support.processes import isolated


def with_an_own_class(folder, **options):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    class Counting(AsyncScheduler):
        plans = 0

        def schedule(self, *args, **kwargs):
            self.plans += 1
            return super().schedule(*args, **kwargs)

    llm = open_llm(folder, scheduler_cls=Counting, **options)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    return generate(llm, logprobs=0), scheduler.plans, [kind.__name__ for kind in type(scheduler).__mro__]


def test_an_operators_scheduler_gets_the_rules_that_its_engine_needs_and_no_others():
    folder, judge = tiny("llama")
    answers, plans, classes = isolated(DEVICES[0], with_an_own_class, folder, **EAGER)
    assert_answers(judge, answers)
    assert plans > 0
    assert {"GrammarEnd", "PriorityOrder", "Pooling", "Drafts", "Stagger"} & set(classes) == {"GrammarEnd"}
