"""The one list of rules."""

from vllm.config import VllmConfig
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_gaudi.errors import refuse_any
from vllm_gaudi.plugin.scheduler.adapter_slots import AdapterSlots
from vllm_gaudi.plugin.scheduler.cache_reset import CacheReset
from vllm_gaudi.plugin.scheduler.drafts import Drafts
from vllm_gaudi.plugin.scheduler.grammar_end import GrammarEnd
from vllm_gaudi.plugin.scheduler.pipeline import LateResume, Stagger
from vllm_gaudi.plugin.scheduler.pooling import Pooling
from vllm_gaudi.plugin.scheduler.priority import PriorityOrder
from vllm_gaudi.plugin.scheduler.rule import GaudiScheduler, Rule
from vllm_gaudi.plugin.scheduler.whole_images import WholeImages

RULES: tuple[type[Rule], ...] = (
    PriorityOrder,
    AdapterSlots,
    CacheReset,
    Drafts,
    GrammarEnd,
    LateResume,
    Stagger,
    Pooling,
    WholeImages,
)


def build_scheduler(chosen: type, vllm_config: VllmConfig, **arguments: object) -> GaudiScheduler:
    refuse_any({"a --scheduler-cls that is no subclass of vLLM's Scheduler": not issubclass(chosen, Scheduler)})
    rules = [rule for rule in RULES if rule.is_needed(vllm_config)]
    with_rules = type(f"Gaudi{chosen.__name__}", (*rules, GaudiScheduler, chosen), {})
    return with_rules(vllm_config=vllm_config, **arguments)
