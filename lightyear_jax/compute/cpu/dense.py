"""Large dense layers, which gain from the same products as a 1×1 convolution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.compute.cpu import products
from lightyear_jax.compute.cpu.convolutions.choice import Convolution
from lightyear_jax.compute.cpu.windows import Window
from lightyear_jax.core.trees import Tree


def replacement(eqn: Any, x: Array, w: Array) -> Array | None:
    """The result of a `dot_general` of x's last axes with w's first, or None for any other."""
    (of_x, of_w), (batch, _) = eqn.params["dimension_numbers"]
    result, free = eqn.outvars[0].aval, x.ndim - len(of_x)
    is_plain = (*of_x, *of_w) == (*range(free, x.ndim), *range(len(of_w))) and not batch
    is_large = math.prod(x.shape[:free]) >= products.MANY_ROWS or w.size >= products.MANY_WEIGHTS
    if not (is_plain and is_large and x.size and x.dtype == w.dtype == result.dtype == np.float32):
        return None
    width = math.prod(x.shape[free:])
    return Convolution(Window())(x.reshape(-1, width), w.reshape(width, -1)).reshape(result.shape)


def updated_last(updates: Tree) -> Tree:
    """The same, but a large matrix's update waits for the small ones, and is NaN if they are.

    Until the backward pass has surely read a matrix, XLA updates a copy of it.
    """

    def is_large(update: Array) -> bool:
        return update.ndim == 2 and update.size >= products.MANY_WEIGHTS

    leaves = jax.tree.leaves(updates)
    if not any(map(is_large, leaves)):
        return updates
    mark = sum(one.ravel()[0] for one in leaves if 0 < one.size < products.MANY_WEIGHTS)
    return jax.tree.map(
        lambda one: jnp.where(jnp.isnan(mark), jnp.nan, one) if is_large(one) else one, updates
    )
