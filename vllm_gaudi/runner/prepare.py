"""Stage 1: a scheduler's plan becomes one flat token batch, padded to a bucket, in one upload."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.images.placing import ImagePlacer
from vllm_gaudi.lora.slots import AdapterSlots
from vllm_gaudi.runner.flatten import Flattener
from vllm_gaudi.runner.flatten_drafts import DraftFlattener
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.step.layout import TokenExtras
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import Batch, Encoding, StepPlan


class Prepare:
    """The only stage that admits and releases requests."""

    def __init__(
        self, rows: Rows, cache: Cache, adapters: AdapterSlots | None = None, images: ImagePlacer | None = None
    ) -> None:
        self.rows = rows
        self.cache = cache
        self.enlarge: Callable[[Shape], Shape] | None = None  # while not every shape is compiled: gives one that is
        self._adapters = adapters
        self._images = images
        self._flatten = (DraftFlattener if cache.buckets.limits.drafts else Flattener)(rows, cache)

    def __call__(self, plan: StepPlan, warm_up_shape: Shape | None = None) -> Batch | None:
        """None if nothing runs. A step is padded to `warm_up_shape`, and a card's attention then gets padding alone."""
        self._apply(plan)
        if not plan.request_ids:
            return None

        flat = self._flatten(plan)
        tokens: list[tuple] = [flat.tokens]
        if self.cache.buckets.limits.token_extras:
            rows = flat.batch.rows()
            slots = self._adapters.for_tokens(rows) if self._adapters else 0 * rows
            tokens.append(TokenExtras(slots, *self._flatten.next_ids(flat)))
        if self.cache.buckets.limits.token_types:
            tokens.append(self._flatten.token_types(flat))
        encodings: Sequence[Encoding] = ()
        if self._images:
            of_images, encodings, horizons = self._images(flat.batch, flat.prompt_runs, self.rows.requests)
            tokens += of_images
            flat = flat._replace(batch=replace(flat.batch, horizons=horizons))

        planned = self.cache.plan(flat.batch)
        shape = warm_up_shape or (self.enlarge(planned.shape) if self.enlarge else planned.shape)
        records = self.cache.layout.pack(shape, flat.samples, tokens, () if warm_up_shape else planned.records)
        requests = self.rows.requests
        return Batch(
            shape=shape,
            buffer=self.cache.device.upload_padded(records, self.cache.layout.capacity),
            host_attention=planned.on_host,
            num_tokens=flat.batch.num_tokens,
            sampling=[requests[row] for row in flat.sampling_rows.tolist()],
            sampling_rows=flat.sampling_rows,
            prefilling=[requests[run.row].id for run in flat.prompt_runs if run.end < len(requests[run.row].token_ids)],
            prompt_runs=flat.prompt_runs,
            scheduled_drafts=flat.scheduled_drafts,
            drafting_attention=planned.drafting_on_host,
            encodings=encodings,
            stays_in_stage=plan.stays_in_stage,
        )

    def _apply(self, plan: StepPlan) -> None:
        if self._images:
            self._images.pool.drop(plan.dropped_images)
        for request_id in plan.released:
            self.rows.release(request_id)
        for request in plan.admitted:
            self.rows.admit(request)
        for request_id, by_group in plan.new_blocks.items():
            for table, pages in zip(self.cache.block_tables, by_group, strict=True):
                table.extend(self.rows.by_request_id[request_id], pages)
