"""Robust aggregation, as plain functions of n vectors of d numbers.

All work under `jit` and `vmap`, with `f`, the number of attackers to withstand, traced or not.
A row is left out if it is broken, or if an [n] `mask` is false for it. It is broken if it is not
finite or, for the rules that measure lengths, if its squared length overflows.
"""

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, refusing

__all__ = [
    "arc",
    "bulyan",
    "centered_clipping",
    "geometric_median",
    "krum",
    "median",
    "multi_krum",
    "nnm",
    "trimmed_mean",
]

Count = Array | int


def median(vectors: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """[d]: the median of each coordinate (Yin et al., 2018).

    >>> median([[1, 5], [2, 0], [90, 3]]).tolist()
    [2.0, 3.0]
    """
    rows, usable = _rows(vectors, mask, squared=False)
    return _trimmed(rows, usable, len(rows))


def trimmed_mean(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[d]: each coordinate's mean without its f largest and f smallest (Yin et al., 2018). n > 2f.

    >>> trimmed_mean([[-90], [1], [2], [90]], f=1).tolist()
    [1.5]
    """
    rows, usable = _rows(vectors, mask, squared=False)
    _check_bound("trimmed_mean", len(rows), f, times=2)
    return _trimmed(rows, usable, f)


def krum(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[d]: the row of least summed squared distance to its n − f − 2 nearest. n > 2f + 2.

    Blanchard et al., 2017. Of equal rows, the first wins.

    >>> krum([[0], [1], [2], [4], [90]], f=1).tolist()
    [1.0]
    """
    return multi_krum(vectors, f, keep=1, mask=mask)


def multi_krum(
    vectors: ArrayLike, f: Count, *, keep: Count | None = None, mask: ArrayLike | None = None
) -> Array:
    """[d]: the mean of the `keep` rows, by default n − f, that `krum` scores best. n > 2f + 2.

    >>> multi_krum([[0], [1], [2], [4], [90]], f=1).tolist()
    [1.75]
    """
    rows, usable = _rows(vectors, mask)
    _check_bound("Krum", len(rows), f, times=2, spare=2)
    return _mean(rows, krum_choice(rows, usable, f, len(rows) - f if keep is None else keep))


def bulyan(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[d]: take out `krum`'s choice n − 2f times, and average what is near their median.

    That is, in each coordinate, the n − 4f values nearest to it (El Mhamdi et al., 2018).
    n > 4f + 2.

    >>> round(float(bulyan([[0], [1], [2], [3], [4], [6], [90]], f=1)[0]), 3)
    2.0
    """
    rows, usable = _rows(vectors, mask)
    n, distances = len(rows), squared_distances(rows)
    _check_bound("bulyan", n, f, times=4, spare=2)

    def take_one(turn: Array, left: Array) -> Array:
        best = _krum_ranks(distances, left, jnp.maximum(n - turn - f - 2, 1)) == 0
        return left & ~(best & (turn < n - 2 * f))

    taken = usable & ~lax.fori_loop(0, n, take_one, usable)
    gaps = jnp.where(taken[:, None], jnp.abs(rows - _trimmed(rows, taken, n)[None]), jnp.inf)
    nearest_first = jnp.take_along_axis(rows, gaps.argsort(axis=0), axis=0)
    return _mean(nearest_first, jnp.arange(n) < jnp.minimum(n - 4 * f, taken.sum()))


def geometric_median(
    vectors: ArrayLike, *, steps: Count = 3, smoothing: float = 1e-6, mask: ArrayLike | None = None
) -> Array:
    """[d]: from v = 0, `steps` times v ← Σ w_k x_k / Σ w_k, w_k = 1/max(smoothing, ‖x_k − v‖).

    Pillutla, Kakade and Harchaoui, 2022.

    >>> geometric_median([[1, 1], [3, 1], [1, 3], [3, 3]], steps=50).round(3).tolist()
    [2.0, 2.0]
    """
    rows, usable = _rows(vectors, mask)

    def reweigh(_: Array, centre: Array) -> Array:
        return _mean(rows, usable / jnp.maximum(smoothing, _lengths(rows - centre[None])))

    return jnp.asarray(lax.fori_loop(0, steps, reweigh, jnp.zeros_like(rows[0])))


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
    rows, usable = _rows(vectors, mask)
    first = jnp.zeros_like(rows[0]) if start is None else jnp.asarray(start, rows.dtype)
    with refusing("Give a start of [d] numbers."):
        chex.assert_shape(first, rows.shape[1:])

    def move(_: Array, centre: Array) -> Array:
        return centre + _mean(_clipped(rows - centre[None], radius), usable)

    return jnp.asarray(lax.fori_loop(0, steps, move, first))


def nnm(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[n, d]: each row as the mean of its n − f nearest, itself included. n > 2f.

    Nearest-neighbour mixing (Allouah et al., 2023). A row that is left out stays as it is.

    >>> nnm([[0], [2], [90]], f=1).tolist()
    [[1.0], [1.0], [46.0]]
    """
    rows, usable = _rows(vectors, mask)
    _check_bound("nnm", len(rows), f, times=2)
    ranks = jnp.where(usable[None], squared_distances(rows), jnp.inf).argsort(1).argsort(1)
    near = (usable[None] & (ranks < len(rows) - f)).astype(rows.dtype)
    mixed = jnp.matmul(near / near.sum(1, keepdims=True).clip(1), rows, precision="highest")
    return jnp.where(usable[:, None], mixed, jnp.asarray(vectors))


def arc(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[n, d]: each row clipped to the (k + 1)-th largest length, k = ⌊2f(n − f)/n⌋. n > 2f.

    Adaptive robust clipping (Allouah et al., 2025). A row that is left out counts as the longest,
    and stays as it is.

    >>> arc([[1], [-2], [64]], f=1).tolist()
    [[1.0], [-2.0], [2.0]]
    """
    rows, usable = _rows(vectors, mask)
    n = len(rows)
    _check_bound("arc", n, f, times=2)
    radius = jnp.sort(jnp.where(usable, _lengths(rows), jnp.inf))[n - 1 - 2 * f * (n - f) // n]
    return jnp.where(usable[:, None], _clipped(rows, radius), jnp.asarray(vectors))


def krum_choice(rows: Array, usable: Array, f: Count, keep: Count) -> Array:
    """[n] flags of the `keep` usable rows that Krum scores best."""
    return usable & (_krum_ranks(squared_distances(rows), usable, len(rows) - f - 2) < keep)


def squared_distances(rows: Array) -> Array:
    """[n, n]. Differences are taken first: a Gram matrix would cancel away the small ones."""
    return jnp.asarray(lax.map(lambda row: ((rows - row[None]) ** 2).sum(1), rows))


def _krum_ranks(distances: Array, usable: Array, neighbours: Count) -> Array:
    others = usable[None] & ~jnp.eye(len(usable), dtype=bool)
    ascending = jnp.sort(jnp.where(others, distances, jnp.inf), axis=1)
    nearest = jnp.arange(len(usable)) < jnp.minimum(neighbours, usable.sum() - 1)
    return jnp.lexsort((jnp.where(nearest[None], ascending, 0).sum(1), ~usable)).argsort()


def _trimmed(rows: Array, usable: Array, trim: Count) -> Array:
    """Trimming stops at the middle one or two of the usable rows, which is their median."""
    count, places = usable.sum(), jnp.arange(len(rows))
    trim = jnp.clip(trim, 0, jnp.maximum(count - 1, 0) // 2)
    ascending = jnp.sort(jnp.where(usable[:, None], rows, jnp.inf), axis=0, stable=False)
    return _mean(ascending, (places >= trim) & (places < count - trim))


def _mean(rows: Array, weights: Array) -> Array:
    return jnp.asarray(trees.weighted_sum(rows, trees.normalised(weights.astype(rows.dtype))))


def _lengths(rows: Array) -> Array:
    return jnp.asarray(jnp.linalg.norm(rows, axis=1))


def _clipped(rows: Array, radius: ArrayLike) -> Array:
    lengths = _lengths(rows)[:, None]
    return rows * jnp.where(lengths > radius, radius / lengths, 1)


def _rows(vectors: ArrayLike, mask: ArrayLike | None, squared: bool = True) -> tuple[Array, Array]:
    """The vectors as floats, with zeros for those that are left out; and flags of the others."""
    rows = jnp.asarray(vectors)
    rows = rows.astype(jnp.promote_types(rows.dtype, jnp.float32))
    wanted = jnp.ones(rows.shape[:1], bool) if mask is None else jnp.asarray(mask, bool)
    with refusing("Give the vectors as [n, d], and a mask as [n]."):
        chex.assert_rank(rows, 2)
        chex.assert_shape(wanted, rows.shape[:1])
    usable = wanted & (jnp.isfinite(_lengths(rows)) if squared else jnp.isfinite(rows).all(1))
    return jnp.where(usable[:, None], rows, 0), usable


def _check_bound(rule: str, n: int, f: Count, times: int, spare: int = 0) -> None:
    """A traced f cannot be checked."""
    if isinstance(f, int | np.integer) and not 0 <= times * f < n - spare:
        raise InputError(
            f"{rule} needs f ≥ 0 and more than {times}f + {spare} vectors, but f = {f} and there "
            f"are {n}. Lower f, or give more vectors."
        )
