"""Working through a batch a few images at a time, so that scratch arrays stay in the cache."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import trees

SCRATCH = 2**19
"""About how many numbers a core's share of the cache holds."""


def images_at_once(images: int, scratch: int, filters: int) -> int:
    """The divisor of `images` that best fits `scratch` numbers an image into the cache.

    Every chunk reads all `filters` numbers again, so large filters ask for large chunks.
    """
    ideal = max(SCRATCH, 3 * filters) / scratch
    if images <= 3 * ideal:
        return images
    divisors = (count for count in range(1, images + 1) if images % count == 0)
    return min(divisors, key=lambda count: abs(math.log(count / ideal)))


def mapped(fn: Callable[[Array], Array], size: int, x: Array) -> Array:
    """`fn(x)`, for a function of each image."""
    return fn(x) if size == len(x) else lax.collapse(lax.map(fn, _split(x, size)), 0, 2)


def summed(fn: Callable[[Array, Array], Array], size: int, a: Array, b: Array) -> Array:
    """`fn(a, b)`, for a sum over the images."""
    if size == len(a):
        return fn(a, b)
    zero = trees.zeros_like(jax.eval_shape(fn, a[:size], b[:size]))
    pairs = _split(a, size), _split(b, size)
    return jnp.asarray(lax.scan(lambda total, pair: (total + fn(*pair), None), zero, pairs)[0])


def _split(x: Array, size: int) -> Array:
    return x.reshape(-1, size, *x.shape[1:])
