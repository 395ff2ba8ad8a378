"""Top-k sparsification and quantisation of a tensor."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def kth_largest(magnitudes: Array, k: Array | int) -> Array:
    """The k-th largest of non-negative values, and infinity for k = 0.

    Floats order as their bits do, so three histograms find it, of 11 bits each. XLA's sort is far
    slower.
    """
    bits = lax.bitcast_convert_type(magnitudes.astype(jnp.float32), jnp.int32).ravel()
    found, wanted = jnp.int32(0), k
    for shift in (22, 11, 0):
        digits = (bits >> shift) - (found << 11)  # out of range where the higher bits differ
        counts = jnp.zeros(2048, jnp.int32).at[digits].add(1, wrap_negative_indices=False)
        at_least = lax.cumsum(counts, reverse=True)
        digit = jnp.sum(at_least[1:] >= wanted, dtype=jnp.int32)
        found, wanted = (found << 11) + digit, wanted - (at_least[digit] - counts[digit])
    return jnp.where(k > 0, lax.bitcast_convert_type(found, jnp.float32), jnp.inf)


def largest(magnitudes: Array, among: Array, count: Array | int) -> Array:
    """Flags of exactly the `count` largest entries `among`, or of all. Ties go to the first.

    >>> largest(jnp.array([3.0, 1.0, 2.0]), jnp.array([False, True, True]), 1).tolist()
    [False, False, True]
    """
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


def sparse_bits(entries: int, share: float | None, bits: int) -> int:
    """Bits for `share` of a tensor's entries, or for all.

    >>> sparse_bits(100, 0.5, 8)  # 50 values, and a bitmap
    500
    """
    if share is None:
        return entries * bits
    return placed_bits(entries, math.ceil(share * entries), bits)


def placed_bits(entries: int, kept: int, bits: int) -> int:
    """Bits for `kept` values, placed by a bitmap or by 32-bit indices."""
    return kept * bits + min(entries, 32 * kept)
