"""Each measurement runs in a process of its own, so that its peak memory is its own too."""

import importlib
import json
import operator
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TORCH = ROOT / ".venv-torch" / "bin" / "python"
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
Figures = dict[str, Any]
"""`steady` and `compile` seconds, `memory` bytes, and whatever else a measurement returns."""
Trial = Callable[[], float]
"""Does some work, and returns the seconds that it took."""


class Worker:
    """`benchmarks.MODULE.FUNCTION(*arguments)` in a fresh process, which then waits.

    The function returns its figures. Under `trials` it may add {task: {way: Trial}}, for `race`.
    """

    def __init__(
        self,
        function: str,
        *arguments: Any,
        python: Path | str = sys.executable,
        environment: dict[str, str] | None = None,
    ) -> None:
        command = [python, "-m", "benchmarks.harness", function, json.dumps(arguments, default=str)]
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | (environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    @cached_property
    def figures(self) -> Figures:
        """Waits until the function has returned."""
        return self._answer()

    def time(self, task: str, way: str) -> float:
        assert way in self.figures["trials"][task]
        print(json.dumps([task, way]), file=self._process.stdin, flush=True)
        return self._answer()

    def finish(self) -> Figures:
        self._process.stdin.close()
        figures = self.figures | {"memory": self._answer()}
        self._process.wait()
        return figures

    def _answer(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self._process.args[3]} failed.")
        return json.loads(line)


def measure(function: str, *arguments: Any, **options: Any) -> Figures:
    return Worker(function, *arguments, **options).finish()


def race(task: str, workers: list[Worker]) -> list[Figures]:
    """Each worker's median time in its best way.

    They take at least three turns, and 15 seconds, so that a machine's drift hits all alike. After
    two turns, a way drops out if it has always been a quarter slower than the worker's best.
    """
    times = [{way: [] for way in worker.figures["trials"][task]} for worker in workers]
    turns, started = 0, time.monotonic()
    while turns < 3 or time.monotonic() - started < 15:
        for worker, ways in zip(workers, times, strict=True):
            for way, own in ways.items():
                own.append(worker.time(task, way))
            limits = [1.25 * min(turn) for turn in zip(*ways.values(), strict=True)]
            for way in [way for way in ways if turns and all(map(operator.gt, ways[way], limits))]:
                del ways[way]
        turns += 1
    best = (min((statistics.median(own), way) for way, own in ways.items()) for ways in times)
    return [{"steady": median, "way": way} for median, way in best]


def seconds(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def trial(work: Callable[..., Any], fresh: Callable[[], tuple[Any, ...]] = tuple) -> Trial:
    """Times `work(*fresh())`, without `fresh`."""
    return lambda: seconds(work, *fresh())[0]


def steady(work: Callable[[], Any], long: float = 10) -> float:
    """The median of at least three calls and two seconds, after one more; or one `long` call."""
    work()
    times = [seconds(work)[0]]
    while (len(times) < 3 and times[0] < long) or (sum(times) < 2 and len(times) < 200):
        times.append(seconds(work)[0])
    return statistics.median(times)


def _serve(function: str, arguments: str) -> None:
    module, name = function.rsplit(".", 1)
    figures = getattr(importlib.import_module(f"benchmarks.{module}"), name)(*json.loads(arguments))
    trials = figures.get("trials", {})
    names = {task: list(ways) for task, ways in trials.items()}
    print(json.dumps({**figures, "trials": names}), flush=True)
    for task, way in map(json.loads, sys.stdin):
        print(json.dumps(trials[task][way]()), flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(peak * (1 if sys.platform == "darwin" else 1024), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
