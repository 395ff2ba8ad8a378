"""Large dense layers, which gain from the same products as a 1×1 convolution."""

import math
from typing import Any

import numpy as np
from jax import Array

from lightyear_jax.compute.cpu import products
from lightyear_jax.compute.cpu.convolutions.choice import Convolution
from lightyear_jax.compute.cpu.windows import Window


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
