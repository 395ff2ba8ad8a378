"""Each measurement runs in a process of its own, so that its peak memory is its own too."""

import importlib
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TORCH = ROOT / ".venv-torch" / "bin" / "python"
Figures = dict[str, Any]
"""`steady` and `compile` seconds, `memory` bytes, and whatever else a measurement returns."""


def measure(function: str, *arguments: Any, python: Path | str = sys.executable) -> Figures:
    """`benchmarks.MODULE.FUNCTION(*arguments)`, in a fresh process."""
    command = [python, "-m", "benchmarks.harness", function, json.dumps(arguments, default=str)]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def seconds(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def steady(work: Callable[..., Any], fresh: Callable[[], tuple[Any, ...]] = tuple) -> float:
    """The median of at least three calls and two seconds, after one more. `fresh` is not timed."""
    first = seconds(work, *fresh())[0]
    if first > 10:  # warming up is lost in so long a call
        return first
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 2 and len(times) < 200):
        times.append(seconds(work, *fresh())[0])
    return statistics.median(times)


if __name__ == "__main__":
    module, name = sys.argv[1].split(".")
    figures = getattr(importlib.import_module(f"benchmarks.{module}"), name)(
        *json.loads(sys.argv[2])
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({**figures, "memory": peak * (1 if sys.platform == "darwin" else 1024)}))
