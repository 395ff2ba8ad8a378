"""The two tables that a run of the benchmarks prints."""

import os

from benchmarks.harness import Figures, measure


class Report:
    def __init__(self) -> None:
        machine = measure("rounds.machine")
        self.rate, self.on_cpu = machine["rate"], machine["device"] == "cpu"
        self.targets: list[str] = []
        print(
            f"JAX {machine['jax']} on {machine['device']}, with {os.cpu_count()} cores. "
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

    def target(self, name: str, value: float, least: float = 0, most: float = float("inf")) -> None:
        wanted = f"at least {least:g}" if least else f"at most {most:g}"
        verdict = "met" if least <= value <= most else "**missed**"
        self.targets.append(f"| {name} | {value:.3g} | {wanted} | {verdict} |")

    def finish(self) -> None:
        print(
            "\n| Ratio | Measured | Target | |\n| --- | ---: | --- | --- |", *self.targets, sep="\n"
        )


def require_same(difference: float, tolerance: float) -> str:
    if not difference <= tolerance:
        raise SystemExit(f"The results differ by {difference:.2g}, more than {tolerance:g}.")
    return f"results differ by {difference:.1e}"
