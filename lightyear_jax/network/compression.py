"""Top-k sparsification and quantisation of a tensor."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lightyear_jax.core.trees import Tree


def kth_largest(magnitudes: Array, k: Array | int) -> Array:
    """The k-th largest of non-negative values, and infinity for k = 0.

    Floats order as their bits do, so 31 counting passes find it. XLA's sort is far slower.
    """
    bits = lax.bitcast_convert_type(magnitudes.astype(jnp.float32), jnp.int32)

    def refine(index: Array, found: Array) -> Array:
        trial = found | (1 << (30 - index)).astype(jnp.int32)
        return jnp.where(jnp.sum(bits >= trial) >= k, trial, found)

    found = lax.bitcast_convert_type(lax.fori_loop(0, 31, refine, jnp.int32(0)), jnp.float32)
    return jnp.where(k > 0, found, jnp.inf)


def largest(magnitudes: Array, among: Array, count: Array | int) -> Array:
    """Flags of exactly the `count` largest entries `among`, or of all. Ties go to the first."""
    threshold = kth_largest(jnp.where(among, magnitudes, 0), count)
    above, tied = among & (magnitudes > threshold), among & (magnitudes == threshold)
    places = count - above.sum()

    def first_tied() -> Array:  # a running sum costs as much as the threshold did
        return tied & (jnp.cumsum(tied).reshape(tied.shape) <= places)

    return jnp.asarray(above | lax.cond(tied.sum() <= places, lambda: tied, first_tied))


def unbiased_levels(key: Array, vector: Array, levels: int) -> Array:
    """QSGD (Alistarh et al., 2017): ‖u‖ sign(u) ⌊s|u|/‖u‖ + U(0, 1)⌋/s, with s `levels`."""
    gap = jnp.linalg.norm(vector) / levels
    heights = jnp.abs(vector) / jnp.where(gap > 0, gap, 1)
    rounds_up = jax.random.uniform(key, vector.shape, vector.dtype) < heights % 1
    return jnp.asarray(gap * jnp.sign(vector) * (jnp.floor(heights) + rounds_up))


class Codebook(NamedTuple):
    """What compressing any block of a tensor needs to know of the whole."""

    threshold: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, tensor: Array, keep: Array | None = None) -> "Codebook":
        """For sending the `keep` entries of largest magnitude, or all of them."""
        threshold = jnp.zeros(())
        if keep is not None:  # zeros are never sent, even where they tie for the last places
            threshold = jnp.maximum(kth_largest(jnp.abs(tensor), keep), np.finfo("float32").tiny)
        return cls(threshold, tensor.min(), tensor.max())

    def apply(self, block: Array, bits: int | None) -> Array:
        """`block` as the receiver sees it: on 2^bits even levels, or zero where not sent."""
        values = block
        if bits is not None:
            gap = (self.high - self.low) / (2**bits - 1)
            values = self.low + gap * jnp.round((block - self.low) / jnp.where(gap > 0, gap, 1))
        return jnp.where(jnp.abs(block) < self.threshold, 0, values)


def quantised(tree: Tree, bits: int) -> Tree:
    """Each tensor on 2^bits even levels, from its least value to its greatest."""
    return jax.tree.map(lambda tensor: Codebook.of(tensor).apply(tensor, bits), tree)


def sparse_bits(entries: int, share: float | None, bits: int) -> int:
    """Bits for `share` of a tensor's entries, or for all."""
    if share is None:
        return entries * bits
    return placed_bits(entries, math.ceil(share * entries), bits)


def placed_bits(entries: int, kept: int, bits: int) -> int:
    """Bits for `kept` values, placed by a bitmap or by 32-bit indices."""
    return kept * bits + min(entries, 32 * kept)
