"""Rules that choose among the vectors by Krum's score."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lightyear_jax.aggregators.coordinates import around_median
from lightyear_jax.aggregators.vectors import Bound, Count, Vectors, mean, squared_distances

KRUM, BULYAN = Bound(2, 2), Bound(4, 2)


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
    given = Vectors.of(vectors, mask)
    return mean(given.rows, _best_by_krum(given, f, keep))


def bulyan(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[d]: take out `krum`'s choice n − 2f times, and average what is near their median.

    That is, in each coordinate, the n − 4f values nearest to it (El Mhamdi et al., 2018).
    n > 4f + 2.

    >>> round(float(bulyan([[0], [1], [2], [3], [4], [6], [90]], f=1)[0]), 3)
    2.0
    """
    return around_median(vectors, 2 * f, mask=bulyan_choice(vectors, f, mask=mask))


def krum_choice(
    vectors: ArrayLike, f: Count, *, keep: Count | None = None, mask: ArrayLike | None = None
) -> Array:
    """[n] flags of the rows that `multi_krum` averages.

    >>> krum_choice([[0], [1], [2], [4], [90]], f=1, keep=1).tolist()
    [False, True, False, False, False]
    """
    return _best_by_krum(Vectors.of(vectors, mask), f, keep)


def _best_by_krum(given: Vectors, f: Count, keep: Count | None) -> Array:
    rows, usable, n = given
    f = KRUM.checked("Krum", given, f)
    ranks = krum_ranks(squared_distances(rows), usable, n - f - 2)
    return usable & (ranks < (n - f if keep is None else keep))


def bulyan_choice(vectors: ArrayLike, f: Count, *, mask: ArrayLike | None = None) -> Array:
    """[n] flags of the n − 2f rows that Krum picks in turn.

    >>> int(bulyan_choice([[0], [1], [2], [3], [4], [6], [90]], f=1).sum())
    5
    """
    rows, usable, n = given = Vectors.of(vectors, mask)
    f, distances = BULYAN.checked("bulyan", given, f), squared_distances(rows)

    def take_one(turn: Array, left: Array) -> Array:
        best = krum_ranks(distances, left, jnp.maximum(n - turn - f - 2, 1)) == 0
        return left & ~(best & (turn < n - 2 * f))

    return jnp.asarray(usable & ~lax.fori_loop(0, len(rows), take_one, usable))


def krum_ranks(distances: Array, usable: Array, neighbours: Count) -> Array:
    """[n], from 0 for the least sum of `distances` to the nearest `neighbours`."""
    others = usable[None] & ~jnp.eye(len(usable), dtype=bool)
    ascending = jnp.sort(jnp.where(others, distances, jnp.inf), axis=1)
    nearest = jnp.arange(len(usable)) < jnp.minimum(neighbours, usable.sum() - 1)
    return jnp.lexsort((jnp.where(nearest[None], ascending, 0).sum(1), ~usable)).argsort()
