"""Rules that walk towards a centre."""

import chex
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lightyear_jax.aggregators.coordinates import median
from lightyear_jax.aggregators.vectors import Count, Vectors, clipping, lengths, mean
from lightyear_jax.core.errors import refusing


def geometric_median(
    vectors: ArrayLike, *, steps: Count = 3, smoothing: float = 1e-6, mask: ArrayLike | None = None
) -> Array:
    """[d]: `steps` times v ← Σ w_k x_k / Σ w_k, with w_k = 1/max(smoothing, ‖x_k − v‖).

    Pillutla, Kakade and Harchaoui, 2022. v starts at the median of each coordinate: from 0, one row
    of zeros would hold it there.

    >>> geometric_median([[1, 1], [3, 1], [1, 3], [3, 3]], steps=50).round(3).tolist()
    [2.0, 2.0]
    """
    rows, usable, _ = Vectors.of(vectors, mask)

    def reweigh(_: Array, centre: Array) -> Array:
        return mean(rows, usable / jnp.maximum(smoothing, lengths(rows - centre[None])))

    return jnp.asarray(lax.fori_loop(0, steps, reweigh, median(rows, mask=usable)))


def centered_clipping(
    vectors: ArrayLike,
    *,
    radius: ArrayLike,
    start: ArrayLike | None = None,
    steps: Count = 1,
    mask: ArrayLike | None = None,
) -> Array:
    """[d]: from v = `start`, or 0, `steps` times v ← v + mean clip(x_k − v, radius).

    clip(x, r) = x · min(1, r/‖x‖). Karimireddy, He and Jaggi, 2021.

    >>> centered_clipping([[1], [64]], radius=2).tolist()
    [1.5]
    """
    rows, usable, _ = Vectors.of(vectors, mask)
    first = jnp.zeros_like(rows[0]) if start is None else jnp.asarray(start, rows.dtype)
    with refusing("Give a start of [d] numbers."):
        chex.assert_shape(first, rows.shape[1:])

    def move(_: Array, centre: Array) -> Array:
        offsets = rows - centre[None]
        return centre + mean(offsets * clipping(lengths(offsets), radius)[:, None], usable)

    return jnp.asarray(lax.fori_loop(0, steps, move, first))
