"""Defines a load, the two steps that serving it comes down to, and the speed that follows from their times.

Each of some clients sends its next request as soon as it has an answer. They are out of step with each other, so a
prompt shares its steps with the other clients' decodes.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple


class Step(NamedTuple):
    decodes: int
    history: int  # tokens that each of those has
    prompts: int = 0
    chunk: int = 0  # tokens of each prompt in this step
    done: int = 0  # and in earlier ones
    shared: int = 0  # tokens at the start of the history that all decodes have in common
    top_p: float = 1.0  # at 1, all are greedy

    def __str__(self) -> str:
        decodes = f"{self.decodes:,} decoding at {self.history:,} tokens"
        if not self.prompts:
            return decodes
        prompts = f"{self.prompts * self.chunk:,} tokens of prompts"
        return f"{prompts} beside {self.decodes:,} decoding" if self.decodes else prompts


@dataclass(frozen=True)
class Load:
    input: int = 1024  # tokens of each prompt
    output: int = 256
    concurrency: int = 32

    def __str__(self) -> str:
        return f"{self.concurrency:,} at once, with {self.input:,} tokens in and {self.output:,} out"

    @property
    def mean_length(self) -> int:
        """Gives the tokens that a request holds, on average, while it decodes."""
        return self.input + (self.output + 1) // 2


class Speed(NamedTuple):
    tokens_per_second: float  # of all answers together
    seconds_to_first_token: float  # with any wait in the queue
    seconds_per_token: float


@dataclass(frozen=True)
class Schedule:
    load: Load
    decode: Step
    mixed: Step  # a prompt's middle chunk stands for all, since their cost grows evenly
    mixed_per_request: float
    in_flight: int  # sets of requests that take such steps at once, on different stages of a pipeline
    running: int  # requests; the others wait

    @classmethod
    def of(cls, load: Load, most_requests: int, most_tokens: int, stages: int = 1) -> "Schedule":
        """The limits are those of the requests that can run, and of the tokens in a step."""
        running = max(1, min(load.concurrency, most_requests))
        in_flight = min(stages, running)
        rows = min(ceil(running / in_flight), most_tokens)
        # So many can decode before their answers would end more quickly than new prompts are read.
        fed = most_tokens * (load.output - 1) // (load.input + load.output - 1)
        room = most_tokens - min(rows - 1, fed)
        arriving = ceil(rows / load.output) * load.input  # tokens of the prompts that come at the same time
        fills_each_step = rows - 1 > fed  # since prompts queue up
        tokens = min(arriving, room) if fills_each_step else arriving // ceil(arriving / room)
        prompts = ceil(tokens / load.input)
        chunk = tokens // prompts
        per_request = load.input / (prompts * chunk)
        beside = min(rows - prompts, fed, int((load.output - 1) / per_request))
        mixed = Step(beside, load.mean_length, prompts, chunk, (load.input - chunk) // 2)
        return cls(load, Step(rows, load.mean_length), mixed, per_request, in_flight, running)

    def speed(self, decode_seconds: float, mixed_seconds: float) -> Speed:
        """The times are from one step of a set of requests to its next."""
        later_tokens = self.load.output - 1
        beside_prompts = min(later_tokens, self.mixed_per_request * self.mixed.decodes)
        in_decode_steps = later_tokens - beside_prompts
        of_decode_steps = in_decode_steps / self.decode.decodes * decode_seconds
        between_answers = (self.mixed_per_request * mixed_seconds + of_decode_steps) / self.in_flight
        decoding = beside_prompts * mixed_seconds + in_decode_steps * decode_seconds
        answering = self.load.concurrency * between_answers
        per_token = decoding / later_tokens if later_tokens else decode_seconds
        return Speed(self.load.output / between_answers, max(answering - decoding, mixed_seconds), per_token)


def seconds_of_a_round(by_stage: list[float], in_flight: int) -> float:
    """A step passes all stages of a pipeline, and the slowest of them must also serve the other steps in flight."""
    return max(sum(by_stage), in_flight * max(by_stage))
