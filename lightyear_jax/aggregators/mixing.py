"""What goes before a rule. Each is an [n, n] matrix that mixes the rows."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lightyear_jax.aggregators import vectors as maths
from lightyear_jax.aggregators.vectors import MAJORITY, Count, Vectors
from lightyear_jax.core import keys


def nnm(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[n, d]: each row as the mean of its n − f nearest, itself included. n > 2f.

    Nearest-neighbour mixing (Allouah et al., 2023). A row that is left out stays as it is.

    >>> nnm([[0], [2], [90]], f=1).tolist()
    [[1.0], [1.0], [46.0]]
    """
    given = Vectors.of(vectors, mask)
    mixed = jnp.matmul(nnm_weights(given, f), given.rows, precision="highest")
    return jnp.where(given.usable[:, None], mixed, jnp.asarray(vectors))


def arc(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[n, d]: each row clipped to the (k + 1)-th largest length, k = ⌊2f(n − f)/n⌋. n > 2f.

    Adaptive robust clipping (Allouah et al., 2025). A broken row counts as the longest. A row that
    is left out stays as it is.

    >>> arc([[1], [-2], [64]], f=1).tolist()
    [[1.0], [-2.0], [2.0]]
    """
    given = Vectors.of(vectors, mask)
    clipped = arc_factors(given, f)[:, None] * given.rows
    return jnp.where(given.usable[:, None], clipped, jnp.asarray(vectors))


def nnm_weights(vectors: Vectors, f: Count) -> Array:
    rows, usable, n = vectors
    ranks = jnp.where(usable[None], maths.squared_distances(rows), jnp.inf).argsort(1).argsort(1)
    return _means(usable[None] & (ranks < n - MAJORITY.checked("nnm", vectors, f)), rows)


def arc_factors(vectors: Vectors, f: Count) -> Array:
    """[n]: the matrix's diagonal."""
    rows, usable, n = vectors
    f, lengths = MAJORITY.checked("arc", vectors, f), maths.lengths(rows)
    ascending = jnp.sort(jnp.where(usable, lengths, jnp.inf))
    return maths.clipping(lengths, ascending[n - 1 - 2 * f * (n - f) // jnp.maximum(n, 1)])


def bucket_weights(key: Array, vectors: Vectors, size: int) -> Array:
    """Random groups of `size` usable rows (Karimireddy, He and Jaggi, 2022).

    A group's mean takes the place of one of its members. The other rows of the matrix are zero.
    """
    rows, usable, _ = vectors
    places = jnp.lexsort((keys.shuffled(key, len(rows), len(rows)), ~usable)).argsort()
    together = places[:, None] // size == places[None] // size
    return _means(together & usable[None] & (usable & (places % size == 0))[:, None], rows)


def _means(members: Array, like: Array) -> Array:
    weights = members.astype(like.dtype)
    return weights / weights.sum(1, keepdims=True).clip(1)
