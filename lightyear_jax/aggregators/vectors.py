"""What the rules take: n vectors, some of them broken, and a bound on the attackers among them."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, refusing

Count = Array | int


class Vectors(NamedTuple):
    """[n, d] `rows`, with zeros where they are not `usable`. `n` includes the broken ones."""

    rows: Array
    usable: Array
    n: Array

    @classmethod
    def of(cls, vectors: ArrayLike, mask: ArrayLike | None, squared: bool = True) -> "Vectors":
        rows = jnp.asarray(vectors)
        rows = rows.astype(jnp.promote_types(rows.dtype, jnp.float32))
        given = jnp.ones(rows.shape[:1], bool) if mask is None else jnp.asarray(mask, bool)
        with refusing("Give the vectors as [n, d], and a mask as [n]."):
            chex.assert_rank(rows, 2)
            chex.assert_shape(given, rows.shape[:1])
        usable = given & (jnp.isfinite(lengths(rows)) if squared else jnp.isfinite(rows).all(1))
        return cls(jnp.where(usable[:, None], rows, 0), usable, given.sum())


class Bound(NamedTuple):
    """A rule needs n > times · f + spare."""

    times: int = 2
    spare: int = 0

    def most(self, n: int) -> int:
        return (n - self.spare - 1) // self.times

    def checked(self, rule: str, vectors: Vectors, f: Count) -> Array:
        """f, lowered to what the rows under the mask allow. A traced f cannot be refused."""
        n = len(vectors.rows)
        if isinstance(f, int | np.integer) and not 0 <= f <= self.most(n):
            raise InputError(
                f"{rule} needs f ≥ 0 and more than {self.times}f + {self.spare} vectors, but "
                f"f = {f} and there are {n}. Lower f, or give more vectors."
            )
        return jnp.minimum(f, (vectors.n - self.spare - 1) // self.times).clip(0)

    def refuse_beyond(self, rule: str, key: str, n: int, f: int, inputs: str = "clients") -> None:
        """The same check for a config, whose `key` sets f."""
        if f > (most := self.most(n)):
            lower = f"Set {key} to {most} or less, or use" if most >= 0 else "Use"
            raise InputError(
                f"With f = {f}, {rule} needs more than {self.times * f + self.spare} {inputs} a "
                f"round, and there are {n}. {lower} more clients."
            )


MAJORITY = Bound()


def mean(rows: Array, weights: Array) -> Array:
    return jnp.asarray(trees.weighted_sum(rows, trees.normalised(weights.astype(rows.dtype))))


def lengths(rows: Array) -> Array:
    return jnp.asarray(jnp.linalg.norm(rows, axis=1))


def clipping(lengths: Array, radius: ArrayLike) -> Array:
    """The factor min(1, radius/length) of each.

    >>> clipping(jnp.array([1.0, 8.0]), 2).tolist()
    [1.0, 0.25]
    """
    return jnp.asarray(trees.shortening(lengths, radius))


def squared_distances(rows: Array) -> Array:
    """[n, n]. Differences are taken first: a Gram matrix would cancel away the small ones.

    >>> squared_distances(jnp.array([[0.0], [3.0]])).tolist()
    [[0.0, 9.0], [9.0, 0.0]]
    """
    return jnp.asarray(lax.map(lambda row: ((rows - row[None]) ** 2).sum(1), rows))


def unit_rows(rows: Array) -> Array:
    """[n, d]: each row at length 1, unless it is zero.

    >>> unit_rows(jnp.array([[0.0, 2.0], [0.0, 0.0]])).tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    norms = lengths(rows)[:, None]
    return rows / jnp.where(norms > 0, norms, 1)
