"""A first convolution and its pooling, a few images at a time.

Their intermediate is a network's largest array, and takes longer to store than to compute.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.compute.cpu import chunks, pooling
from lightyear_jax.compute.cpu.convolutions import direct, general
from lightyear_jax.compute.multilinear import Form


def pooled_convolution(convolution: Any, pool: Any, x: Array, w: Array) -> Array | None:
    """The result of the two equations, or None unless they are a stem with the images first."""
    image, _, result = convolution.params["dimension_numbers"]
    is_stem = image[0] == result[0] == 0 and x.shape[image[1]] <= direct.COLOURS
    if not (is_stem and general.is_supported(convolution) and pooling.keeps_apart(pool, 0)):
        return None

    def both(x: Array, w: Array) -> Any:
        return pooling.replacement(pool, general.replacement(convolution, x, w))

    form = _InChunks(both, pool.invars[0].aval.size // len(x), pool.outvars[0].aval.shape[1:])
    chunked = jax.custom_jvp(lambda x, w: form(x, w))
    chunked.defjvp(lambda primals, tangents: jax.jvp(both, primals, tangents))
    return chunked(x, w)


def pooled_normalised(
    convolution: Any, pool: Any, x: Array, w: Array, mean: Array, scale: Array
) -> Array | None:
    """The same with (y − mean) · scale between them, by channel. The filter takes the scale."""
    _, (filters, *_), (_, channels, *_) = convolution.params["dimension_numbers"]
    shape = tuple(n if axis == channels else 1 for axis, n in enumerate(pool.invars[0].aval.shape))
    is_by_channel = (
        jnp.shape(mean) == jnp.shape(scale) == shape and shape[channels] == w.shape[filters]
    )
    commutes = pooling.is_maximum_of_pixels(pool) and pooling.keeps_apart(pool, channels)
    if not (is_by_channel and commutes and w.dtype == scale.dtype == np.float32):
        return None
    pooled = pooled_convolution(convolution, pool, x, w * scale.swapaxes(channels, filters))
    return None if pooled is None else pooled - mean * scale


@dataclass(frozen=True)
class _InChunks(Form):
    """Not linear, and never differentiated: as a form it learns the batch after any `vmap`."""

    fn: Callable[[Array, Array], Array]
    scratch: int
    result: tuple[int, ...]
    per_image: ClassVar[tuple[bool, ...]] = (True, True, False)

    def shape(self, slot: int, *others: tuple[int, ...]) -> tuple[int, ...]:
        return (others[0][0], *self.result)

    def compute(self, slot: int, *others: Array) -> Array:
        x, w = others
        size = chunks.images_at_once(len(x), 2 * self.scratch, w.size)
        return chunks.mapped(lambda x: self.fn(x, w), size, x)
