"""Building a kernel a block at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree


def blockwise(
    against: Callable[[Tree], Callable[[Tree], Array]], rows: Tree, columns: Tree, most: int
) -> Array:
    """[rows, columns, ...] from `against(some rows)(some columns)`, with `most` samples a side."""

    def strip(some: Tree) -> Array:
        return jnp.concatenate(lax.map(against(some), _blocks(columns, most)), axis=1)

    n, m = (len(jax.tree.leaves(side)[0]) for side in (rows, columns))
    return jnp.concatenate(lax.map(strip, _blocks(rows, most)))[:n, :m]


def _blocks(samples: Tree, most: int) -> Tree:
    """[blocks, rows, ...], padded with the last sample."""
    length = len(jax.tree.leaves(samples)[0])
    count = -(-length // max(1, most))
    rows = jnp.arange(count * -(-length // count)).reshape(count, -1)
    return trees.take(samples, jnp.minimum(rows, length - 1))
