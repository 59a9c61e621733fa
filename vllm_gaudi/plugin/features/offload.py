"""Does the worker's share of vLLM's OffloadingConnector. vLLM's own scheduler decides what is stored and loaded.

vLLM's worker for that connector addresses a GPU's memory by pointers, so its jobs go to our host tier instead.
"""

import time
from typing import cast

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import BlockIDsLoadStoreSpec, LoadStoreSpec
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.outputs import KVConnectorOutput

from vllm_gaudi.errors import StartupError
from vllm_gaudi.features.transfer.host_tier import HostTier, Job
from vllm_gaudi.log import logger
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.features.connector import Connector
from vllm_gaudi.plugin.features.feature import Setup
from vllm_gaudi.plugin.platform.connectors import OFFLOADING, connector_of


class Offload(Connector):
    name = "offloading the KV cache"
    advice = "Lower --kv-offloading-size (cpu_bytes_to_use)"
    tier: HostTier

    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return connector_of(config) == OFFLOADING

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._stores_of_step: list[Job] = []
        self._loading: dict[int, str] = {}  # requests, by job

    def host_pages(self, cache_config: KVCacheConfig) -> int:
        spec = CPUOffloadingSpec(build_offloading_config(self.setup.config, cache_config))
        pages: int = getattr(spec, vllm_version.host_page_count)
        if not pages:
            raise StartupError("Not one block fits in --kv-offloading-size (cpu_bytes_to_use). Raise it.")
        return pages

    def open(self, cache_config: KVCacheConfig) -> None:
        pages = self.host_pages(cache_config)
        self.tier = HostTier(self.mover, pages)
        size = pages * self.mover.page_bytes / 2**30
        logger.info("The host keeps %d blocks of the cache, in %.2f GiB for each worker.", pages, size)

    @torch.inference_mode()
    def before_step(self, scheduled: SchedulerOutput) -> None:
        jobs = cast(OffloadingConnectorMetadata, scheduled.kv_connector_metadata)
        urgent = jobs.jobs_to_flush or set()
        for job_id, store in jobs.store_jobs.items():
            job = Job(job_id, _pages(store.src_spec), _pages(store.dst_spec))
            if job_id in urgent:
                self.tier.store(job)
            else:
                self._stores_of_step.append(job)
        if urgent:
            self.tier.flush(urgent)
        for job_id, load in jobs.load_jobs.items():
            self._loading[job_id] = load.req_id
            self.tier.load(Job(job_id, _pages(load.dst_spec), _pages(load.src_spec)))

    @torch.inference_mode()
    def after_step(self, is_idle: bool) -> KVConnectorOutput | None:
        for job in self._stores_of_step:
            self.tier.store(job)
        self._stores_of_step.clear()
        self.tier.advance(is_idle)
        finished = self.tier.take_finished()
        return self._report(finished) if finished else None

    @torch.inference_mode()
    def finish_all(self) -> None:
        self.tier.finish_all()

    def _report(self, finished: list[Job]) -> KVConnectorOutput:
        news = OffloadingWorkerMetadata()
        loaded = set()
        for job in finished:
            news.mark_completed(job.id)
            totals = news.transfer_stats.store
            if job.id in self._loading:
                loaded.add(self._loading.pop(job.id))
                totals = news.transfer_stats.load
            totals.record(len(job.pages) * self.mover.page_bytes, time.perf_counter() - job.began_at)
        return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=news)


def _pages(spec: LoadStoreSpec) -> list[int]:
    return cast(BlockIDsLoadStoreSpec, spec).block_ids.tolist()
