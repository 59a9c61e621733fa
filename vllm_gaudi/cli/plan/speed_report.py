"""Writes the part of a plan that estimates its speed."""

from dataclasses import dataclass, field

_ASSUMPTIONS = (
    "The speeds and times are estimates. Their range holds for steps that are bound by the card, not by the host.",
    "Requests are greedy, share no prefix, use no adapter and have no image. Tokens choose evenly among experts.",
    "The warm-up is a first one, with no recipe cached. Its time rests on one published figure.",
)


@dataclass(frozen=True)
class StepReport:
    step: str
    milliseconds: float
    bound_by: str
    launches: int
    least_milliseconds: float  # to read its weights and its decodes' cache once


@dataclass(frozen=True)
class SpeedReport:
    """Its fields are those of the JSON. They are null unless an estimate was asked for, and made."""

    load: str | None = None
    running: int | None = None  # of its requests; the others wait
    tokens_per_second: float | None = None
    time_to_first_token_ms: float | None = None
    time_per_token_ms: float | None = None
    warmup_minutes: float | None = None
    published_over_estimated: tuple[float, float] | None = None
    steps: list[StepReport] = field(default_factory=list)
    why_no_estimate: str | None = None

    def assumptions(self) -> tuple[str, ...]:
        return _ASSUMPTIONS if self.steps else ()

    def lines(self) -> list[str]:
        if self.why_no_estimate:
            return ["", f"There is no estimate of its speed. {self.why_no_estimate}"]
        if self.tokens_per_second is None or self.published_over_estimated is None:
            return []
        least, most = self.published_over_estimated

        def with_range(value: float | None, form: str, factors: tuple[float, float] = (1 / most, 1 / least)) -> str:
            return "{}, or from {} to {}".format(*(form.format((value or 0) * factor) for factor in (1, *factors)))

        return [
            "",
            f"An estimate for {self.load}. None of it was measured on a card.",
            f"  Running at once      {self.running:,}; any others wait",
            f"  Tokens a second      {with_range(self.tokens_per_second, '{:,.0f}', (least, most))}",
            f"  Time to first token  {with_range(self.time_to_first_token_ms, '{:,.0f} ms')}",
            f"  Time a token         {with_range(self.time_per_token_ms, '{:,.1f} ms')}",
            f"  Warm-up              roughly {self.warmup_minutes:,.0f} minutes",
            *(
                f"  A step of {step.step} takes {step.milliseconds:,.1f} ms, and is bound by {step.bound_by}."
                for step in self.steps
            ),
            f"  Reading the weights and the cache once takes at least {self.steps[0].least_milliseconds:,.1f} ms.",
            error_range(self.published_over_estimated),
        ]


def error_range(published_over_estimated: tuple[float, float]) -> str:
    least, most = published_over_estimated
    return f"Published speeds that the calibration did not use are {least:g} to {most:g} times their estimates."
