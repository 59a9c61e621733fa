"""Writes a plan as text or JSON."""

import json
from dataclasses import asdict, dataclass, field

from vllm_gaudi.cli.plan.accounts import Accounts, gib
from vllm_gaudi.cli.plan.speed_report import SpeedReport

SOFTWARE = "1.24"
ASSUMPTIONS = (
    f"Gaudi software {SOFTWARE} or later, with each fused kernel that no variable turns off.",
    "All of the card's memory is free, and compiled graphs and their workspace fit in what is not allowed.",
    "The checkpoint holds what its config says, and quantizes each layer that the config does not exempt.",
    "If there is a drafter, it shares the target's embeddings and output layer, where their shapes agree.",
    "If an image tower calls torch's own attention, that holds all its scores at once. A card may need less.",
    "The tokenizer, adapters and parsers that the flags name are sound, and the host has room. Neither is looked at.",
    "No layer has the large biases for which it would keep its cache out of FP8.",
    "The first layer shares the others' graphs. If a start finds that it cannot, warm-up compiles twice as much.",
)


@dataclass(frozen=True)
class Alternative:
    flags: str  # to add
    cards: int
    kv_cache_tokens: int


@dataclass
class Report:
    """Its fields are those of the JSON. Bytes are those of the fullest card."""

    card: str
    card_bytes: int
    served: bool | None = False  # both are None if the plan itself has failed
    fits: bool | None = False
    reason: str = ""  # why not
    obstacles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what is ignored or changed
    replicas: int = 1
    cards: int = 0  # of one replica
    max_model_len: int = 0
    accounts: Accounts = field(default_factory=Accounts)
    kv_cache_tokens: int = 0
    snapshots: int = 0
    shapes: int = 0
    alternatives: list[Alternative] = field(default_factory=list)
    speed: SpeedReport = field(default_factory=SpeedReport)

    def as_json(self) -> str:
        fields = asdict(self)
        nested = {**fields.pop("accounts"), **fields.pop("speed")}
        return json.dumps({**fields, **nested, "assumptions": self._assumptions()}, indent=2)

    def _assumptions(self) -> tuple[str, ...]:
        return (*ASSUMPTIONS, *self.speed.assumptions())

    def as_text(self) -> str:
        notes = ["", "Ignored or changed:", *(f"- {note}" for note in self.notes)] if self.notes else []
        if self.served is None:
            return "\n".join((f"No plan can be made of this model. {self.reason}", *notes))
        if not self.served:
            return "\n".join(("It would not start:", *(f"- {each}" for each in self.obstacles), *notes))
        cards = f"{self.cards} x {self.card} with {self.card_bytes / 2**30:g} GiB"
        lines = self._of_fit(cards) if self.fits else self._of_misfit(cards)
        if self.replicas > 1:
            lines.append(f"That is for one replica. The {self.replicas} take {self.replicas} times the cards.")
        if self.replicas > 1 and self.kv_cache_tokens:
            lines.append(f"They hold {self.replicas * self.kv_cache_tokens:,} tokens in all.")
        lines += self._of_alternatives()
        assumed = (f"- {assumption}" for assumption in self._assumptions())
        return "\n".join((*lines, *self.speed.lines(), *notes, "", "Assumed:", *assumed))

    def _of_fit(self, cards: str) -> list[str]:
        requests = f"{self.kv_cache_tokens / self.max_model_len:.1f} requests of {self.max_model_len:,}"
        return [
            f"It would start, and fits on {cards}. On the fullest card:",
            *self.accounts.lines(f"{self.kv_cache_tokens:,} tokens, or {requests}", self.snapshots),
            f"Warm-up runs {self.shapes:,} shapes.",
        ]

    def _of_misfit(self, cards: str) -> list[str]:
        return [
            f"Its settings are supported, but it does not fit on {cards}. {self.reason}",
            f"The weights take {gib(self.accounts.weights_bytes)} of the fullest card.",
        ]

    def _of_alternatives(self) -> list[str]:
        if self.fits:
            return [
                f"With {each.flags}, they would hold {each.kv_cache_tokens:,} tokens in all."
                for each in self.alternatives
            ]
        lines = [
            f"It fits with {each.flags}: {each.cards} x {self.card}, {each.kv_cache_tokens:,} tokens of cache."
            for each in self.alternatives
        ]
        return lines or ["No one change that was tried makes it fit."]
