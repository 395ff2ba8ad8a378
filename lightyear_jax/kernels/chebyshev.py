"""A stiff-stable explicit ODE solver: second-order Runge–Kutta–Chebyshev, with error control.

The scheme is that of Sommeijer, Shampine and Verwer (1997). A step of s stages is stable for
lengths up to about 0.65 s²/ρ, where ρ bounds the spectral radius of the system's Jacobian.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree

MOST_STAGES = 128  # float32 cannot follow the recurrence of many more
MOST_EVALUATIONS = 50_000
_STIFFNESS = 1.54  # s stages are stable while this × the radius × the step ≤ s² − 1
_SHORT_STEPS, _LONG_STEPS = 13, 8  # what NTK-DFL's rounds take at the default tolerance
_MOST_UNROLLED = 16


class Problem(NamedTuple):
    """dy/dt = derivative(y) from the tree y(0) = `start`, at the increasing `times`.

    Attributes:
      radius: the derivative at some y -> a bound on the spectral radius of its Jacobian there.
      tolerance: the relative error of a step, in `norm`.
    """

    derivative: Callable[[Tree], Tree]
    start: Tree
    times: Array
    radius: Callable[[Tree], Array]
    norm: Callable[[Tree], Array]
    tolerance: Array | float


class _Progress(NamedTuple):
    time: Array
    y: Tree
    slope: Tree
    step: Array
    evaluations: Array

    def goes_on(self, end: Array, most_evaluations: int) -> Array:
        return (self.time < end) & (self.evaluations < most_evaluations) & (self.step > 0)


def solve(problem: Problem) -> tuple[Tree, Tree, Array]:
    """y and its slope at each time, and the count of evaluations. A time not reached has NaN."""

    def advance(progress: _Progress, end: Array) -> tuple[_Progress, Tree]:
        def try_step(now: _Progress) -> _Progress:
            stiffness = _STIFFNESS * problem.radius(now.slope)
            step, arrival = _length(now, end, stiffness, MOST_STAGES)
            stages = jnp.nan_to_num(1 + jnp.sqrt(1 + step * stiffness))
            return _tried(problem, now, step, arrival, stages.clip(2, MOST_STAGES).astype(int))

        progress = lax.while_loop(
            lambda now: now.goes_on(end, MOST_EVALUATIONS), try_step, progress
        )
        missed = jnp.where(progress.time < end, jnp.nan, 0)
        return progress, jax.tree.map(lambda part: part + missed, (progress.y, progress.slope))

    progress, (ys, slopes) = lax.scan(advance, _start(problem), problem.times)
    return ys, slopes, progress.evaluations


def solve_in_lockstep(problem: Problem, stages: int = 12) -> tuple[Tree, Tree, Array]:
    """The same, for problems under `vmap` on an accelerator, to the same tolerance.

    A step has so many `stages`, or a third of them while steps are still short. It is as long as
    those and its error allow, and the `times` are interpolated. So the host is asked whether any
    problem is left only after as many steps as most need.
    """
    times, end = problem.times, problem.times[-1]

    def try_step(stages: int, held: tuple[_Progress, Tree]) -> tuple[_Progress, Tree]:
        now, found = held
        step, arrival = _length(now, end, _STIFFNESS * problem.radius(now.slope), stages)
        after = _tried(problem, now, step, arrival, stages)

        def cubic(*ends: Array) -> Array:
            """Hermite's, through the values and slopes at both ends of the step."""
            y, slope, next_y, next_slope = (part[None] for part in ends)
            share = trees.along_rows((times - now.time) / step, y)
            bend = step * (1 - share) * ((1 - share) * slope - share * next_slope)
            return y + share * (share * (3 - 2 * share) * (next_y - y) + bend)

        between = jax.tree.map(cubic, now.y, now.slope, after.y, after.slope)
        return after, trees.where((now.time < times) & (times <= after.time), between, found)

    held = (_start(problem), trees.repeat(trees.scale(problem.start, jnp.nan), len(times)))
    held = lax.fori_loop(0, _SHORT_STEPS, lambda _, held: try_step(stages // 3, held), held)
    held = lax.fori_loop(0, _LONG_STEPS, lambda _, held: try_step(stages, held), held)
    most = MOST_EVALUATIONS * MOST_STAGES // stages  # which reaches as far as `solve` does
    now, found = lax.while_loop(
        lambda held: held[0].goes_on(end, most), partial(try_step, stages), held
    )
    return found, jax.vmap(problem.derivative)(found), now.evaluations


def _start(problem: Problem) -> _Progress:
    slope = problem.derivative(problem.start)
    step = jnp.minimum(problem.times[0], 2 / (problem.radius(slope) + 1e-30))
    return _Progress(jnp.zeros_like(step), problem.start, slope, step, jnp.ones((), int))


def _length(now: _Progress, end: Array, stiffness: Array, stages: int) -> tuple[Array, Array]:
    """The next step, which so many `stages` keep stable, and the time at which it arrives."""
    left, longest = end - now.time, (stages**2 - 1) / (stiffness + 1e-30)
    pieces = jnp.maximum(1, jnp.ceil(left / jnp.minimum(1.2 * now.step, longest)))
    return left / pieces, jnp.where(pieces == 1, end, now.time + left / pieces)


def _tried(
    problem: Problem, now: _Progress, step: Array, arrival: Array, stages: Array | int
) -> _Progress:
    """Take the step if its error allows, and choose the length of the next."""
    weights = jnp.asarray(_table(), step.dtype)[stages]

    def stage(done: Array, held: tuple[Tree, ...]) -> tuple[Tree, ...]:
        """Stages are offsets from y, which keeps rounding small. The last gives the new slope."""
        offset, offset_before, _ = held
        slope = problem.derivative(trees.add(now.y, offset))
        last, before, own, first = weights[done + 1]
        following = jax.tree.map(
            lambda a, b, c, d: last * a + before * b + step * (own * c + first * d),
            *(offset, offset_before, slope, now.slope),
        )
        return following, offset, slope

    offset = trees.scale(now.slope, weights[0, 3] * step)
    held = (offset, trees.zeros_like(offset), now.slope)
    is_short = isinstance(stages, int) and stages <= _MOST_UNROLLED
    offset, _, slope = lax.fori_loop(0, stages, stage, held, unroll=is_short or None)
    y = trees.add(now.y, offset)
    defect = problem.norm(
        trees.add(trees.scale(trees.add(now.slope, slope), 0.4 * step), offset, -0.8)
    )
    error = jnp.nan_to_num(defect / (problem.tolerance * problem.norm(y) + 1e-30), nan=1e6)
    growth = jnp.clip(0.8 * (error + 1e-12) ** (-1 / 3), 0.1, 10)
    time, y, slope = trees.where(error <= 1, (arrival, y, slope), now[:3])
    return _Progress(time, y, slope, step * growth, now.evaluations + stages)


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
