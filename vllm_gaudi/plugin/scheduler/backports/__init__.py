"""These rules mend in vLLM 0.26.0 what 0.36.0 does itself. The package goes when that version does."""

from vllm_gaudi.plugin.scheduler.backports.adapter_slots import AdapterSlots
from vllm_gaudi.plugin.scheduler.backports.adjacent_images import AdjacentImages
from vllm_gaudi.plugin.scheduler.backports.cache_reset import CacheReset
from vllm_gaudi.plugin.scheduler.backports.draft_counts import DraftCounts
from vllm_gaudi.plugin.scheduler.backports.loaded_first import LoadedFirst
from vllm_gaudi.plugin.scheduler.backports.pipeline import LateResume, Stagger

BACKPORTS = (AdapterSlots, AdjacentImages, CacheReset, DraftCounts, LateResume, LoadedFirst, Stagger)
