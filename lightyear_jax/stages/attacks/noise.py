"""Additive noise, as LIGHTYEAR's paper and code have it."""

import jax
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker, option


class Noise(Attack):
    """θ ⊙ (1 + s z), or θ + s z, for standard normal z."""

    reads_updates = False

    scale: float = option(1.205, "the noise's standard deviation", ge=0)
    additive: bool = option(False, "add the noise, as the paper says, unlike its code")

    def forge(self, attacker: Attacker) -> Tree:
        def noisy(key: Array, leaf: Array) -> Array:
            noise = self.scale * jax.random.normal(key, leaf.shape, leaf.dtype)
            return leaf + (noise if self.additive else leaf * noise)

        return trees.map_random(noisy, attacker.key, attacker.model)
