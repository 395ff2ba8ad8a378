"""Compiles the papers' rounds for one H100 and for eight, and tabulates what the compiler made."""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tabulate import tabulate

from benchmarks.compiler.cost import NAMES, Cost
from benchmarks.harness import CORES

PREFACE = """Compiled by XLA for an H100 SXM, and never run: a time is a bound, not a measurement.
The figures are one card's, for a round, with the loops multiplied out."""


def size(name: str, cards: int, cost: Cost) -> dict[str, str]:
    figures = cost.figures
    return {
        "Round": name,
        "Cards": str(cards),
        "Compile (CPU s)": f"{figures['compile']:.0f}",
        "Peak (GB)": f"{figures['peak'] / 1e9:.2f}",
        "Temporaries (GB)": f"{figures['temporaries'] / 1e9:.2f}",
        "Plan over peak": f"{figures['plan'] / figures['peak']:.2f}" if "plan" in figures else "",
        "Launches": f"{cost.launches:,.0f}",
        "Waits": f"{cost.waits:,.0f}",
        "Between cards (GB)": f"{cost.exchanged / 1e9:.3g}",
        "Moved (GB)": f"{cost.moved / 1e9:,.1f}",
        "TFLOP": f"{cost.flops / 1e12:,.3f}",
        "Over the needed": f"{cost.flops * cards / figures['needed']:.2f}",
        "Off tensor cores": f"{cost.off_tensor_cores:.0%}",
        "Bound (ms)": f"{cost.bound * 1e3:,.1f}",
    }


def calls(name: str, cards: int, cost: Cost) -> dict[str, str]:
    kinds = {kind: f"{times:,.0f}" for kind, times in sorted(cost.calls.items()) if " " in kind}
    return {"Round": name, "Cards": str(cards), **kinds}


def report(costs: dict[tuple[str, int], Cost]) -> str:
    tables = (
        tabulate(
            [row(*key, cost) for key, cost in costs.items()],
            "keys",
            "github",
            disable_numparse=True,
        )
        for row in (size, calls)
    )
    return "\n\n".join([PREFACE, *tables]) + "\n"


parser = argparse.ArgumentParser(prog="python -m benchmarks.compiler", description=__doc__)
parser.add_argument("rounds", nargs="*", help="only those whose names match one of these patterns")
parser.add_argument("--cards", type=int, nargs="+", default=[1, 8])
parser.add_argument("--out", type=Path, default=Path("out/check-compile.md"), help="for the tables")
parser.add_argument("--keep", action="store_true", help="write each program's text beside them")
arguments = parser.parse_args()
names = [name for name in NAMES if any(re.search(part, name) for part in arguments.rounds or [""])]
if not names:
    parser.error(f"No round has such a name. Choose from: {'; '.join(NAMES)}.")
arguments.out.parent.mkdir(parents=True, exist_ok=True)


def compiled(key: tuple[str, int]) -> Cost:
    file = arguments.out.resolve().with_name(f"{key[0]} on {key[1]}.hlo")
    return Cost.of(*key, file if arguments.keep else None)


keys, costs = [(name, cards) for name in names for cards in arguments.cards], {}
with ThreadPoolExecutor(min(CORES, 8)) as pool:
    for key, cost in zip(keys, pool.map(compiled, keys), strict=True):
        costs[key] = cost
        arguments.out.write_text(report(costs))
print(report(costs), end="")
