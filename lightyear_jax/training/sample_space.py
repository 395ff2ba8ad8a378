"""Plain SGD on a first dense layer, in the span of one client's images.

A step adds to W only multiples of the batch's images, so W = W₀ + Xᵀ A throughout, and the layer's
results are X W₀ + (X Xᵀ) A. With few images and many steps, A is far cheaper to train than W.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.models.adapter import Model
from lightyear_jax.models.first_layer import AfterFirstLayer
from lightyear_jax.training.options import TrainOptions

_PASS_OVER_WEIGHTS = 24  # a step reads and writes its matrix in the time of this many images


class SampleSpace(NamedTuple):
    """X [images, pixels], W₀, X W₀ and X Xᵀ. Its methods take A, [images, width], as `moves`."""

    images: Array
    weight: Array
    start: Array
    gram: Array

    @classmethod
    def of(cls, images: Array, weight: Array) -> "SampleSpace":
        images = lax.collapse(images, 1)
        return cls(images, weight, images @ weight, images @ images.T)

    @property
    def unmoved(self) -> Array:
        return jnp.zeros_like(self.start)

    def results(self, moves: Array, rows: Array) -> Array:
        return self.start[rows] + self.gram[rows] @ moves

    def moved_weight(self, moves: Array) -> Array:
        return self.weight + self.images.T @ moves


def is_exact(options: TrainOptions) -> bool:
    """Whether each step moves W by the gradient alone, on images that stay as they are."""
    extras = (options.momentum, options.weight_decay, options.clip_norm, options.proximal)
    is_plain = options.optimizer == "sgd" and all(extra is None for extra in extras)
    return is_plain and not options.augment and options.precision == "float32"


def rest_of(
    model: Model, options: TrainOptions, size: float, capacity: int
) -> AfterFirstLayer | None:
    """The model after its first layer, if clients of `size` images, padded to `capacity`, gain."""
    if model.frozen or model.takes_tokens or not is_exact(options):
        return None
    if (rest := _cut(model.whole, options.batch_size)) is None:
        return None
    pixels, [width] = math.prod(model.input_shape), rest.input_shape
    unit, amount = options.amount
    visits = amount * (size if unit == "epochs" else min(size, options.batch_size))
    steps = visits * width * (1 + _PASS_OVER_WEIGHTS / options.batch_size)
    products = capacity * (pixels * (2 * width + capacity) + steps)
    return rest if products < 0.7 * 2 * pixels * steps else None


# Compiled rounds are found again by the identity of their model.
_cut = functools.lru_cache(maxsize=96)(AfterFirstLayer.of)
