"""Stage 1 makes a scheduler's plan one flat token batch, padded to a bucket, in one upload."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.runner.tokens import TokenSource
from vllm_gaudi.step.part import Part, with_own
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import Batch, StepPlan


class Prepare:
    """This is the only stage that admits and releases requests."""

    def __init__(self, rows: Rows, cache: Cache, tokens: TokenSource, parts: Sequence[Part] = ()) -> None:
        self.rows = rows
        self.cache = cache
        self.enlarge: Callable[[Shape], Shape] | None = None  # while not every shape is compiled: gives one that is
        self._tokens = tokens
        self.step_sizes = {name: ladder for part in parts for name, ladder in part.step_sizes.items()}
        self._arrangers = with_own(Part.arrange, parts)
        self._writers = with_own(Part.write, parts)
        for part in parts:
            cache.layout.add_token_sections(part.sections)

    def __call__(self, plan: StepPlan, warm_up_shape: Shape | None = None) -> Batch | None:
        """Gives None if nothing runs. With a `warm_up_shape`, a card's attention gets padding alone."""
        self._apply(plan)
        if not plan.request_ids:
            return None

        first_launches = [launch for part in self._arrangers for launch in part.arrange()]
        step = self._tokens.flatten(plan, self.rows)
        for part in self._writers:
            part.write(step)

        attention = self.cache.plan(step.batch)
        shape = warm_up_shape or self._compiled(attention.shape, step.sizes)
        records = self.cache.layout.pack(shape, step.records, () if warm_up_shape else attention.records)
        requests = self.rows.requests
        return Batch(
            shape=shape,
            buffer=self.cache.device.upload_padded(records, self.cache.layout.capacity),
            host_attention=attention.on_host,
            num_tokens=step.batch.num_tokens,
            sampling=[requests[row] for row in step.sampling_rows.tolist()],
            sampling_rows=step.sampling_rows,
            prefilling=[requests[run.row].id for run in step.prompt_runs if run.end < len(requests[run.row].token_ids)],
            prompt_runs=step.prompt_runs,
            scheduled_drafts=step.scheduled_drafts,
            drafting_attention=attention.drafting_on_host,
            launches=first_launches + step.launches,
            stays_on_rank=plan.stays_on_rank,
            warms_up=warm_up_shape is not None,
        )

    def _apply(self, plan: StepPlan) -> None:
        for request_id in plan.released:
            self.rows.release(request_id)
        for request in plan.admitted:
            self.rows.admit(request)
        for request_id, by_group in plan.new_blocks.items():
            for table, pages in zip(self.cache.block_tables, by_group, strict=True):
                table.extend(self.rows.by_request_id[request_id], pages)

    def _compiled(self, shape: Shape, part_sizes: dict[str, int]) -> Shape:
        if self.step_sizes:
            shape = replace(shape, part_sizes=tuple(part_sizes[name] for name in self.step_sizes))
        return self.enlarge(shape) if self.enlarge else shape
