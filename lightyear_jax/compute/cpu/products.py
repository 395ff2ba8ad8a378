"""Products with a transposed operand, which gradients are made of, in the order XLA prefers."""

import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.cpu.fusion import apart

MANY_ROWS = 256
MANY_WEIGHTS = 2**18
_LANES = 16  # a product with fewer columns than a register holds is slower, not faster


def over_columns(rows: Array, weights: Array) -> Array:
    """rows @ weightsᵀ. XLA repacks the right operand, so weights that outweigh few rows go left."""
    if rows.shape[-2] > 64 or weights.size < MANY_WEIGHTS:
        return _product("...ik,...jk->...ij", rows, weights)
    count = rows.shape[-2]
    whole = jnp.pad(rows, [(0, 0)] * (rows.ndim - 2) + [(0, -count % _LANES), (0, 0)])
    return transposed(_product("...ik,...jk->...ij", weights, whole))[..., :count, :]


def over_rows(a: Array, b: Array) -> Array:
    """aᵀ @ b. It is up to twice as fast with the narrower operand on the left."""
    if a.shape[-1] <= b.shape[-1] or a.shape[-2] < MANY_ROWS:
        return a.mT @ b
    return transposed(_product("...ki,...kj->...ij", b, a))


@apart()
def transposed(x: Array) -> Array:
    return x.mT


@apart(static=1)
def _product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b)
