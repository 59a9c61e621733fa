"""Lists the rules, and puts those that a server needs in front of its scheduler's class."""

from vllm.config import VllmConfig
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_gaudi.errors import refuse_any
from vllm_gaudi.plugin.compat import ON_0_26
from vllm_gaudi.plugin.scheduler.connectors import Loans, Offloading
from vllm_gaudi.plugin.scheduler.drafts import Drafts
from vllm_gaudi.plugin.scheduler.grammar_end import GrammarEnd
from vllm_gaudi.plugin.scheduler.long_rope import LongRope
from vllm_gaudi.plugin.scheduler.pooling import Pooling
from vllm_gaudi.plugin.scheduler.priority import PriorityOrder
from vllm_gaudi.plugin.scheduler.rule import GaudiScheduler, Rule
from vllm_gaudi.plugin.scheduler.snapshots import Snapshots
from vllm_gaudi.plugin.scheduler.whole_images import WholeImages

RULES: list[type[Rule]] = [
    PriorityOrder,
    LongRope,
    Drafts,
    GrammarEnd,
    Pooling,
    WholeImages,
    Snapshots,
    Loans,
    Offloading,
]
if ON_0_26:
    from vllm_gaudi.plugin.scheduler.backports import BACKPORTS

    RULES += BACKPORTS


def build_scheduler(chosen: type, vllm_config: VllmConfig, **arguments: object) -> GaudiScheduler:
    refuse_any({"a --scheduler-cls that is no subclass of vLLM's Scheduler": not issubclass(chosen, Scheduler)})
    rules = [rule for rule in RULES if rule.is_needed(vllm_config)]
    with_rules = type(f"Gaudi{chosen.__name__}", (*rules, GaudiScheduler, chosen), {})
    return with_rules(vllm_config=vllm_config, **arguments)
