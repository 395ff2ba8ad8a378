"""A stiff-stable explicit ODE solver: second-order Runge–Kutta–Chebyshev, with error control.

The scheme is that of Sommeijer, Shampine and Verwer (1997). A step of s stages is stable for
lengths up to about 0.65 s²/ρ, where ρ bounds the spectral radius of the system's Jacobian.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from lightyear_jax.core import trees

MOST_STAGES = 128  # float32 cannot follow the recurrence of many more
MOST_EVALUATIONS = 50_000
_STAGES_A_TICK = 4
_BLOCKS = ((8, 7), (32, 3), (256, 3), (4096, 3))
"""Ticks in a block, and the most such blocks. Each pair costs one decision more than its blocks."""


class Problem(NamedTuple):
    """dy/dt = derivative(y) from y(0) = `start`, at the increasing `times`.

    Attributes:
      radius: y -> a bound on the spectral radius of the derivative's Jacobian there.
      tolerance: the relative error of a step, in `norm`.
    """

    derivative: Callable[[Array], Array]
    start: Array
    times: Array
    radius: Callable[[Array], Array]
    norm: Callable[[Array], Array]
    tolerance: Array | float


class _Progress(NamedTuple):
    time: Array
    y: Array
    slope: Array
    step: Array
    evaluations: Array

    @property
    def can_go_on(self) -> Array:
        return (self.evaluations < MOST_EVALUATIONS) & (self.step > 0)


class _Attempt(NamedTuple):
    """A step under way. Its stages are held as offsets from y, which keeps rounding small."""

    step: Array
    arrival: Array
    stages: Array
    done: Array
    offset: Array
    offset_before: Array
    slope: Array


def solve(problem: Problem) -> tuple[Array, Array, Array]:
    """y and its slope at each time, and the count of evaluations. A time not reached has NaN."""

    def advance(progress: _Progress, end: Array) -> tuple[_Progress, tuple[Array, Array]]:
        def try_step(now: _Progress) -> _Progress:
            attempt = _begin(problem, now, end)
            attempt = lax.fori_loop(
                0, attempt.stages, lambda _, a: _stage(problem, now, a), attempt
            )
            return _conclude(problem, now, attempt)

        progress = lax.while_loop(lambda now: (now.time < end) & now.can_go_on, try_step, progress)
        missed = jnp.where(progress.time < end, jnp.nan, 0)
        return progress, (progress.y + missed, progress.slope + missed)

    progress, reached = lax.scan(advance, _start(problem), problem.times)
    return *reached, progress.evaluations


class _Machine(NamedTuple):
    """`reached` counts the times that are passed, and `found` has y and its slope at each."""

    now: _Progress
    attempt: _Attempt
    reached: Array
    found: Array


def solve_in_lockstep(problem: Problem) -> tuple[Array, Array, Array]:
    """The same steps, for an accelerator, whose host makes at most 20 decisions.

    A tick works through a few stages, and begins the next step if that ends one. So problems under
    `vmap` never wait for each other's steps, and ticks come in blocks of a fixed length.
    """
    times = problem.times

    def is_running(machine: _Machine) -> Array:
        return (machine.reached < len(times)) & machine.now.can_go_on

    def tick(_: Array, machine: _Machine) -> _Machine:
        now, attempt, reached, found = machine
        attempt = lax.fori_loop(0, _STAGES_A_TICK, lambda _, a: _stage(problem, now, a), attempt)
        ends = is_running(machine) & (attempt.done == attempt.stages)
        now = trees.where(ends, _conclude(problem, now, attempt), now)
        arrives = ends & (now.time >= times[reached])
        place = jnp.where(arrives, reached, len(times))
        found = found.at[place].set(jnp.stack([now.y, now.slope]), mode="drop")
        following = _begin(problem, now, times[jnp.minimum(reached + arrives, len(times) - 1)])
        return _Machine(now, trees.where(ends, following, attempt), reached + arrives, found)

    def in_blocks(machine: _Machine, ticks: int, blocks: int) -> _Machine:
        return lax.while_loop(
            lambda held: (held[0] < blocks) & is_running(held[1]),
            lambda held: (held[0] + 1, lax.fori_loop(0, ticks, tick, held[1])),
            (0, machine),
        )[1]

    now, unknown = _start(problem), jnp.full_like(problem.start, jnp.nan)
    found = trees.repeat(jnp.stack([unknown, unknown]), len(times))
    machine = _Machine(now, _begin(problem, now, times[0]), jnp.zeros((), int), found)
    for ticks, blocks in _BLOCKS:
        machine = in_blocks(machine, ticks, blocks)
    return machine.found[:, 0], machine.found[:, 1], machine.now.evaluations


def _start(problem: Problem) -> _Progress:
    y = problem.start
    step = jnp.minimum(problem.times[0], 2 / (problem.radius(y) + 1e-30))
    return _Progress(jnp.zeros_like(step), y, problem.derivative(y), step, jnp.ones((), int))


def _begin(problem: Problem, now: _Progress, end: Array) -> _Attempt:
    left, stiffness = end - now.time, 1.54 * problem.radius(now.y)
    longest = (MOST_STAGES**2 - 1) / (stiffness + 1e-30)
    pieces = jnp.maximum(1, jnp.ceil(left / jnp.minimum(1.2 * now.step, longest)))
    step = left / pieces
    stages = jnp.clip(jnp.nan_to_num(1 + jnp.sqrt(1 + step * stiffness)), 2, MOST_STAGES).astype(
        int
    )
    offset = _weights(now.y, stages, 0)[3] * step * now.slope
    arrival = jnp.where(pieces == 1, end, now.time + step)
    return _Attempt(step, arrival, stages, 0 * stages, offset, jnp.zeros_like(offset), now.slope)


def _stage(problem: Problem, now: _Progress, attempt: _Attempt) -> _Attempt:
    """One evaluation. The last gives the slope where the step ends, and more change nothing."""
    done = jnp.minimum(attempt.done + 1, attempt.stages)
    slope = problem.derivative(now.y + attempt.offset)
    last, before, own, first = _weights(now.y, attempt.stages, done)
    offset = last * attempt.offset + before * attempt.offset_before
    offset += attempt.step * (own * slope + first * now.slope)
    return attempt._replace(done=done, offset=offset, offset_before=attempt.offset, slope=slope)


def _conclude(problem: Problem, now: _Progress, attempt: _Attempt) -> _Progress:
    """Take the step if its error allows, and choose the length of the next."""
    y, step = now.y + attempt.offset, attempt.step
    defect = problem.norm(0.4 * step * (now.slope + attempt.slope) - 0.8 * attempt.offset)
    error = jnp.nan_to_num(defect / (problem.tolerance * problem.norm(y) + 1e-30), nan=1e6)
    growth = jnp.clip(0.8 * (error + 1e-12) ** (-1 / 3), 0.1, 10)
    time, y, slope = trees.where(error <= 1, (attempt.arrival, y, attempt.slope), now[:3])
    return _Progress(time, y, slope, step * growth, now.evaluations + attempt.stages)


def _weights(like: Array, stages: Array, done: Array | int) -> Array:
    return jnp.asarray(_table(), like.dtype)[stages, done]


@functools.cache
def _table() -> NDArray[np.float64]:
    """[s, j, 4]: in a step of s stages, how offset j + 1 follows.

    The weights are those of offsets j and j − 1, and of the step times the slopes at j and at 0.
    """
    table = np.zeros((MOST_STAGES + 1, MOST_STAGES + 1, 4))
    for s in range(2, MOST_STAGES + 1):
        w0, degrees = 1 + 2 / 13 / s**2, np.arange(s + 1)
        angles = degrees * np.arccosh(w0)
        value, slope = np.cosh(angles), degrees * np.sinh(angles) / np.sqrt(w0**2 - 1)
        bend = (degrees**2 * value - w0 * slope) / (w0**2 - 1)
        w1, b = slope[s] / bend[s], np.pad(bend[2:] / slope[2:] ** 2, (2, 0), mode="edge")
        growth = 2 * b[2:] / b[1:-1]
        first = -(1 - b[1:-1] * value[1:-1]) * growth * w1
        table[s, 0, 3], table[s, s, 0] = b[1] * w1, 1
        table[s, 1:s] = np.column_stack([growth * w0, -b[2:] / b[:-2], growth * w1, first])
    return table
