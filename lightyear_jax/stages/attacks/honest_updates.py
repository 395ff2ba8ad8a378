"""What an attacker that sees the honest messages knows of them."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Variables
from lightyear_jax.stages import Messages, option

Direction = Literal["deviation", "mean", "sign"]


def direction_option() -> Any:
    return option("deviation", "against the honest deviation, their mean update, or its signs")


class HonestUpdates(NamedTuple):
    """Updates count from the honest clients' mean start, which for a server is θ.

    Attributes:
      model: their mean message.
      mean: [d], μ, their mean update.
      offsets: [n, d], a_k = Δ_k − μ, and zero for those that are not `honest`.
    """

    model: Variables
    mean: Array
    offsets: Array
    honest: Array

    @classmethod
    def of(cls, messages: Messages, honest: Array) -> "HonestUpdates":
        weights = trees.normalised(honest)
        start, model = trees.weighted_sum((messages.starts["params"], messages.models), weights)
        centre = ravel_pytree(model["params"])[0]
        offsets = trees.as_matrix(messages.models["params"]) - centre[None]
        mean = centre - ravel_pytree(start)[0]
        return cls(model, mean, jnp.where(honest[:, None], offsets, 0), honest)

    @property
    def deviation(self) -> Array:
        """[d]: σ, with one degree of freedom less; zero for one client."""
        return trees.root((self.offsets**2).sum(0) / jnp.maximum(self.honest.sum() - 1, 1))

    @property
    def squared_lengths(self) -> Array:
        """[n]: ‖a_k‖²."""
        return (self.offsets**2).sum(1)

    @property
    def squared_distances(self) -> Array:
        """[n, n], and zero unless both are honest. The offsets are centred, so little cancels."""
        products = jnp.matmul(self.offsets, self.offsets.T, precision="highest")
        squares = products.diagonal()[:, None] + products.diagonal()[None] - 2 * products
        return jnp.where(self.honest[:, None] & self.honest[None], squares.clip(0), 0)

    def along(self, vector: Array) -> Array:
        """[n]: a_k · vector."""
        return jnp.matmul(self.offsets, vector, precision="highest")

    def unit(self, direction: Direction) -> Array:
        vectors = {"deviation": self.deviation, "mean": self.mean, "sign": jnp.sign(self.mean)}
        length = jnp.linalg.norm(vectors[direction])
        return vectors[direction] / jnp.where(length > 0, length, 1)

    def shifted(self, shift: Array) -> Variables:
        """The message of the update μ + `shift`. Its BatchNorm statistics are the honest mean."""
        params = self.model["params"]
        return self.model | {"params": trees.add(params, trees.from_vector(shift, params))}
