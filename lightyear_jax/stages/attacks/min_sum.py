"""Min-sum (Shejwalkar and Houmansadr, 2021)."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker, Messages, option
from lightyear_jax.stages.attacks.crowd import Crowd, Direction, direction_option


class MinSum(Attack):
    """μ − γu, with the summed squared distances of the most outlying honest update."""

    direction: Direction = direction_option()
    form: Literal["paper", "code"] = option("paper", "the authors' code takes the most central")

    def observe(self, messages: Messages, honest: Array) -> Tree:
        """γ = max_k ‖a_k‖, or in the authors' code the minimum."""
        crowd = Crowd.of(messages, honest)
        squares = jnp.where(honest, crowd.squared_lengths, jnp.nan)
        reach = jnp.sqrt(jnp.nanmax(squares) if self.form == "paper" else jnp.nanmin(squares))
        return crowd.shifted(-reach * crowd.unit(self.direction))

    def forge(self, attacker: Attacker) -> Tree:
        return attacker.observed
