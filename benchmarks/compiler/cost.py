"""What a compiled round's launches add up to, on one card."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from benchmarks.compiler import card
from benchmarks.compiler.hlo import Launch
from benchmarks.compiler.rounds import ROUNDS
from benchmarks.harness import Figures, measure

KERNELS = {"empirical_ntk": "full", "empirical_ntk, TF32": "tf32"}
NAMES = [*ROUNDS, *KERNELS]


@dataclass(frozen=True)
class Cost:
    """`figures` has `compile` seconds; `peak`, `temporaries` and `plan` bytes; `needed` FLOPs."""

    figures: Figures

    @classmethod
    def of(cls, name: str, cards: int = 1, keep: Any = None, **changes: Any) -> "Cost":
        """`keep` is a file for the program's text, and `changes` are config keys."""
        if name in KERNELS:
            return cls(_compiling("empirical_ntk", KERNELS[name], cards, keep))
        return cls(_compiling("paper_round", name, cards, changes, keep))

    @classmethod
    def of_configs(cls, settings: list[dict[str, Any]], cards: int = 1) -> list["Cost"]:
        return list(map(cls, _compiling("small_rounds", settings, cards)["rounds"]))

    @property
    def steps(self) -> list[Launch]:
        return [Launch(*fields) for fields in self.figures["launches"]]

    @property
    def calls(self) -> Counter[str]:
        """How often each kind is launched, with the loops multiplied out."""
        return sum((Counter({step.kind: step.times}) for step in self.steps), Counter())

    @property
    def launches(self) -> float:
        return self.calls.total() - self.waits

    @property
    def waits(self) -> float:
        return self.calls["wait"]

    @property
    def flops(self) -> float:
        return sum(step.times * step.flops for step in self.steps)

    @property
    def moved(self) -> float:
        return sum(step.times * step.nbytes for step in self.steps if step.kind != "exchange")

    @property
    def exchanged(self) -> float:
        return sum(step.times * step.nbytes for step in self.steps if step.kind == "exchange")

    @property
    def off_tensor_cores(self) -> float:
        """As a share of the FLOPs outside a kernel's solve."""
        steps = [step for step in self.steps if "kernel_solve" not in step.place]
        plain = sum(step.times * step.flops for step in steps if step.unit == "fp32")
        return plain / sum(step.times * step.flops for step in steps)

    @property
    def bound(self) -> float:
        """Seconds, if kernels ran in turn, each at the card's peak and from a full cache.

        Waits are free, and exchanges hide behind the kernels.
        """

        def least(step: Launch) -> float:
            moving = (step.nbytes - card.CACHE) / card.BANDWIDTH
            return max(step.flops / card.FLOPS[step.unit], moving, card.LEAST_LAUNCH)

        kernels = (step for step in self.steps if step.kind not in ("wait", "exchange"))
        return max(sum(step.times * least(step) for step in kernels), self.exchanged / card.LINK)


def _compiling(function: str, *arguments: Any) -> Figures:
    return measure(f"compiler.compiling.{function}", *arguments, environment=card.environment())
