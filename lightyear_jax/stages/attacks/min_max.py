"""Min-max (Shejwalkar and Houmansadr, 2021)."""

import jax.numpy as jnp
from jax import Array

from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker, Messages
from lightyear_jax.stages.attacks.crowd import Crowd, Direction, direction_option


class MinMax(Attack):
    """μ − γu, as far from any honest update as two of those are from each other."""

    direction: Direction = direction_option()

    def observe(self, messages: Messages, honest: Array) -> Tree:
        """γ = min_k √((u·a_k)² + D² − ‖a_k‖²) − u·a_k, with D the largest honest distance."""
        crowd = Crowd.of(messages, honest)
        unit = crowd.unit(self.direction)
        along, room = crowd.along(unit), crowd.squared_distances.max() - crowd.squared_lengths
        reaches = jnp.sqrt(along**2 + room.clip(0)) - along
        return crowd.shifted(-jnp.where(honest, reaches, jnp.inf).min() * unit)

    def forge(self, attacker: Attacker) -> Tree:
        return attacker.observed
