"""The two tables that a run of the benchmarks prints."""

import math
import sys
from collections.abc import Sequence

from benchmarks.harness import CORES, Figures, measure


class Report:
    """Prints each measurement as it comes, and the ratios at the end.

    Attributes:
      pythons: the interpreters that race PyTorch, each with the name of its JAX.
    """

    def __init__(self, more_pythons: Sequence[str] = ()) -> None:
        machines = {p: measure("rounds.machine", python=p) for p in [sys.executable, *more_pythons]}
        self.pythons = {python: f"JAX {machine['jax']}" for python, machine in machines.items()}
        machine = machines[sys.executable]
        self.rate, self.on_cpu = machine["rate"], machine["device"] == "cpu"
        self.targets: list[str] = []
        print(
            f"{' and '.join(self.pythons.values())} on {machine['device']}, with {CORES} cores. "
            f"Matrix products run at {self.rate / 1e9:.0f} GFLOP/s.\n"
        )
        print("| Measurement | Compile (s) | Steady (s) | Peak (GB) | Share of that rate | Note |")
        print("| --- | ---: | ---: | ---: | ---: | --- |")

    def add(self, name: str, figures: Figures, flops: float = 0, note: str = "") -> float:
        """Print a measurement, and return its steady time."""
        cells = [
            name,
            f"{figures['compile']:.1f}" if "compile" in figures else "",
            f"{figures['steady']:.3g}",
            f"{figures['memory'] / 1e9:.2f}" if "memory" in figures else "",
            f"{flops / figures['steady'] / self.rate:.0%}" if flops else "",
            note,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        return figures["steady"]

    def target(self, name: str, *values: float, least: float = 0, most: float = math.inf) -> None:
        """`values` has one ratio, or one for each Python."""
        wanted = f"at least {least:g}" if least else f"at most {most:g}"
        verdict = "met" if all(least <= value <= most for value in values) else "**missed**"
        shown = ", ".join(f"{value:.3g}" for value in values)
        self.targets.append(f"| {name} | {shown} | {wanted} | {verdict} |")

    def finish(self) -> None:
        print(
            "\n| Ratio | Measured | Target | |\n| --- | ---: | --- | --- |", *self.targets, sep="\n"
        )


def require_same(difference: float, tolerance: float) -> str:
    if not difference <= tolerance:
        raise SystemExit(f"The results differ by {difference:.2g}, more than {tolerance:g}.")
    return f"results differ by {difference:.1e}"
