"""Sending several rounds to the devices at once, and still timing each."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from lightyear_jax.core.trees import Tree
from lightyear_jax.runs.placing import devices

_MOST_SECONDS = 2  # a stop signal waits this long
_MOST_ROUNDS = 100


def length(wanted: int, seconds: float | None) -> int:
    """How many of `wanted` rounds to send, if the last took `seconds`. All processes agree."""
    if wanted == 1 or seconds is None:
        return 1
    return -devices.largest(-max(1, int(min(wanted, _MOST_ROUNDS, _MOST_SECONDS / seconds))))


def run(
    step: Callable[[Tree], tuple[Tree, Tree]], state: Tree, rounds: int
) -> tuple[Tree, list[tuple[Tree, float]]]:
    """The last state, and each round's info and seconds.

    A round's time starts when it is sent or when the one before ends, whichever is later.
    """
    starts, infos, ends = [], [], []
    with ThreadPoolExecutor(1) as clock:
        for left in reversed(range(rounds)):
            starts.append(time.perf_counter())
            state, info = step(state)
            infos.append(info)
            if left:
                ends.append(clock.submit(_ready_at, info))
    times = [0.0, *(end.result() for end in ends), _ready_at((state, info))]
    seconds = [times[n + 1] - max(start, times[n]) for n, start in enumerate(starts)]
    return state, list(zip(jax.device_get(infos), seconds, strict=True))


def _ready_at(arrays: object) -> float:
    jax.block_until_ready(arrays)
    return time.perf_counter()
