"""A stiff-stable explicit ODE solver: second-order Runge–Kutta–Chebyshev, with error control.

The scheme is that of Sommeijer, Shampine and Verwer (1997). A step of s stages is stable for
lengths up to about 0.65 s²/ρ, where ρ bounds the spectral radius of the system's Jacobian.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

MOST_STAGES = 128  # float32 cannot hold the coefficients of many more
MOST_EVALUATIONS = 50_000


class _Progress(NamedTuple):
    time: Array
    y: Array
    slope: Array
    step: Array
    evaluations: Array


def solve(
    derivative: Callable[[Array], Array],
    start: Array,
    times: Array,
    radius: Callable[[Array], Array],
    norm: Callable[[Array], Array],
    tolerance: Array | float,
) -> tuple[Array, Array, Array]:
    """Solve dy/dt = derivative(y) from y(0) = `start`, with a relative error a step in `norm`.

    `radius(y)` bounds the spectral radius of the derivative's Jacobian at y.

    Returns y and its slope at each of the increasing `times`, and the count of evaluations. Both
    are NaN at a time that `MOST_EVALUATIONS` did not reach.
    """

    def advance(progress: _Progress, end: Array) -> tuple[_Progress, tuple[Array, Array]]:
        def attempt(now: _Progress) -> _Progress:
            left, stiffness = end - now.time, 1.54 * radius(now.y)
            longest = (MOST_STAGES**2 - 1) / (stiffness + 1e-30)
            pieces = jnp.maximum(1, jnp.ceil(left / jnp.minimum(1.2 * now.step, longest)))
            step = left / pieces
            stages = jnp.clip(1 + jnp.sqrt(1 + step * stiffness), 2, MOST_STAGES).astype(int)
            y = _step(derivative, now.y, now.slope, step, stages)
            slope = derivative(y)
            defect = norm(0.8 * (now.y - y) + 0.4 * step * (now.slope + slope))
            error = jnp.nan_to_num(defect / (tolerance * norm(y) + 1e-30), nan=1e6)
            growth = jnp.clip(0.8 * (error + 1e-12) ** (-1 / 3), 0.1, 10)
            taken = (jnp.where(pieces == 1, end, now.time + step), y, slope)
            kept = (jnp.where(error <= 1, new, old) for new, old in zip(taken, now, strict=False))
            time, y, slope = kept
            return _Progress(time, y, slope, step * growth, now.evaluations + stages)

        def unfinished(now: _Progress) -> Array:
            return (now.time < end) & (now.evaluations < MOST_EVALUATIONS) & (now.step > 0)

        progress = lax.while_loop(unfinished, attempt, progress)
        missed = jnp.where(progress.time < end, jnp.nan, 0)
        return progress, (progress.y + missed, progress.slope + missed)

    first = jnp.minimum(times[0], 2 / (radius(start) + 1e-30))
    progress = _Progress(jnp.zeros_like(first), start, derivative(start), first, jnp.ones((), int))
    progress, reached = lax.scan(advance, progress, times)
    return *reached, progress.evaluations


def _next_polynomial(w0: Array, last: Array, before: Array) -> Array:
    """(T_j, T_j', T_j'') at w0, from those of the two degrees before."""
    return 2 * w0 * last - before + jnp.stack([0 * w0, 2 * last[0], 4 * last[1]])


def _step(
    derivative: Callable[[Array], Array], y0: Array, slope0: Array, step: Array, stages: Array
) -> Array:
    w0 = 1 + (2 / 13) / stages.astype(y0.dtype) ** 2
    degree0, degree1 = jnp.array([1, 0, 0], y0.dtype), jnp.stack([w0, 1 + 0 * w0, 0 * w0])
    top, _ = lax.fori_loop(
        1, stages, lambda _, pair: (_next_polynomial(w0, *pair), pair[0]), (degree1, degree0)
    )
    w1 = top[1] / top[2]

    # The stages are held as offsets from y0, which keeps rounding small.
    def stage(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        last, before, b_last, b_before, offset_last, offset_before = carry
        polynomial = _next_polynomial(w0, last, before)
        b = polynomial[2] / polynomial[1] ** 2
        push = derivative(y0 + offset_last) - (1 - b_last * last[0]) * slope0
        offset = (
            2 * b / b_last * (w0 * offset_last + w1 * step * push) - b / b_before * offset_before
        )
        return polynomial, last, b, b_last, offset, offset_last

    b = 1 / (2 * w0) ** 2
    carry = (degree1, degree0, b, b, b * w1 * step * slope0, jnp.zeros_like(y0))
    return jnp.asarray(y0 + lax.fori_loop(1, stages, stage, carry)[4])
