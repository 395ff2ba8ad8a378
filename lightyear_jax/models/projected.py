"""A model that sees its inputs through a fixed random projection."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import keys
from lightyear_jax.core.trees import Variables
from lightyear_jax.host import machine
from lightyear_jax.models.adapter import Model


class ProjectedModel(Model):
    """x ↦ inner(x G), for a public Gaussian matrix G whose entries have variance 1/dimensions.

    `inner` takes images of shape [1, 1, dimensions]. G is the same for every client and seed.
    """

    def __init__(self, inner: Model, input_shape: tuple[int, ...]) -> None:
        super().__init__(input_shape)
        self.inner = inner
        dimensions = inner.input_shape[-1]
        what, numbers = f"A projection to {dimensions:,}", math.prod(input_shape) * dimensions
        machine.require_ram(20 * numbers, what, "Lower method.projection.")
        draws = keys.host_rng(0, "projection").normal(size=(math.prod(input_shape), dimensions))
        self.matrix = (draws / math.sqrt(dimensions)).astype("float32")

    def init(self, key: Array) -> Variables:
        return self.inner.init(key)

    def project(self, x: Array) -> Array:
        return jnp.dot(jax.lax.collapse(x, 1), self.matrix)[:, None, None]

    def forward(self, variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
        return self.inner.forward(variables, self.project(x), key)
