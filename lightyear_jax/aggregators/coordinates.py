"""Rules that treat each coordinate alone."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lightyear_jax.aggregators.vectors import MAJORITY, Count, Vectors, mean


def median(vectors: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """[d]: the median of each coordinate (Yin et al., 2018).

    >>> median([[1, 5], [2, 0], [90, 3]]).tolist()
    [2.0, 3.0]
    """
    given = Vectors.of(vectors, mask, squared=False)
    return _trimmed(given, given.n)


def trimmed_mean(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[d]: each coordinate's mean without its f largest and f smallest (Yin et al., 2018). n > 2f.

    >>> trimmed_mean([[-90], [1], [2], [90]], f=1).tolist()
    [1.5]
    """
    given = Vectors.of(vectors, mask, squared=False)
    return _trimmed(given, MAJORITY.checked("trimmed_mean", given, f))


def around_median(vectors: ArrayLike, drop: Count, *, mask: ArrayLike | None = None) -> Array:
    """[d]: each coordinate's mean without the `drop` values farthest from its median.

    >>> around_median([[1], [2], [3], [90]], drop=1).tolist()
    [2.0]
    """
    rows, usable, _ = Vectors.of(vectors, mask, squared=False)
    gaps = jnp.where(usable[:, None], jnp.abs(rows - median(rows, mask=usable)[None]), jnp.inf)
    nearest_first = jnp.take_along_axis(rows, gaps.argsort(axis=0), axis=0)
    return mean(nearest_first, jnp.arange(len(rows)) < jnp.maximum(usable.sum() - drop, 1))


def _trimmed(vectors: Vectors, trim: Count) -> Array:
    """Trimming stops at the middle one or two of the usable rows, which is their median."""
    rows, usable, _ = vectors
    count, places = usable.sum(), jnp.arange(len(rows))
    trim = jnp.clip(trim, 0, jnp.maximum(count - 1, 0) // 2)
    ascending = jnp.sort(jnp.where(usable[:, None], rows, jnp.inf), axis=0, stable=False)
    return mean(ascending, (places >= trim) & (places < count - trim))
