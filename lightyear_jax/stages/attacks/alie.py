"""A little is enough (Baruch, Baruch and Goldberg, 2019)."""

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker, Messages, option


class Alie(Attack):
    """The honest mean minus z honest standard deviations, a coordinate at a time."""

    reads_updates = False

    z: float = option(1.0, "how many standard deviations")

    def observe(self, messages: Messages, honest: Array) -> Tree:
        def shifted(stack: Array) -> Array:
            mean = trees.weighted_sum(stack, trees.normalised(honest))
            variance = trees.weighted_sum((stack - mean[None]) ** 2, trees.normalised(honest))
            return jnp.asarray(mean - self.z * jnp.sqrt(variance))

        return jax.tree.map(shifted, messages.models)

    def forge(self, attacker: Attacker) -> Tree:
        return attacker.observed
