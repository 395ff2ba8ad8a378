"""BatchNorm's and GroupNorm's (x − mean) · scale, without an array for the difference."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def scaled(x: Array, mean: Array, scale: Array) -> Array | None:
    """x · scale − mean · scale, or None unless the second term is smaller than x.

    Its gradient sums over x twice, where the usual form sums three times and stores x − mean. It
    rounds no worse than x itself is rounded.
    """
    is_smaller = math.prod(np.broadcast_shapes(jnp.shape(mean), jnp.shape(scale))) < jnp.size(x)
    if not is_smaller or jnp.result_type(x) not in (np.float32, np.float64):
        return None
    # Adding, not subtracting, makes this term's sum in the gradient the same as the bias's.
    return lax.add(lax.mul(x, scale), lax.neg(lax.mul(mean, scale)))
