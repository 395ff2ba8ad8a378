"""The bytes that real clients would send."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree


class Traffic(struct.PyTreeNode):
    """Counts of messages, beside the size of each kind. Their product overflows 32 bits."""

    counts: Array
    sizes: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, messages: Sequence[tuple[Array | int, int]]) -> "Traffic":
        """From (count, bytes each) pairs."""
        counts, sizes = zip(*messages, strict=True)
        return cls(jnp.array(counts, jnp.int32), sizes)

    @property
    def total(self) -> NDArray[np.int64]:
        """The exact bytes, outside `jit`. After a `scan` or a `vmap`, an array of them."""
        return np.asarray(self.counts, np.int64) @ np.array(self.sizes, np.int64)

    def __int__(self) -> int:
        return int(self.total)


def payload(tree: Tree, bits: int | None = None) -> int:
    """The bytes of a tree's float tensors: as they are, or at `bits` a value and a range each.

    >>> payload({"w": jnp.zeros(10)}), payload({"w": jnp.zeros(10)}, bits=4)
    (40, 13)
    """
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    if bits is None:
        return trees.nbytes(leaves)
    return sum(-(-trees.count(leaf) * bits // 8) + 8 for leaf in leaves)
