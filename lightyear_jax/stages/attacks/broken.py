"""Attackers that corrupt their own model, as LIGHTYEAR's paper and code have it, and others."""

from typing import Any, Literal

import jax
import optax
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.models.adapter import Model
from lightyear_jax.stages import Attack, Attacker, option


class Noise(Attack):
    """The attacker's own model with noise: θ ⊙ (1 + s z), or θ + s z, for standard normal z."""

    reads_updates = False

    scale: float = option(1.205, "the noise's standard deviation", ge=0)
    additive: bool = option(False, "add the noise, as the paper says, unlike its code")

    def forge(self, attacker: Attacker) -> Tree:
        def noisy(key: Array, leaf: Array) -> Array:
            noise = self.scale * jax.random.normal(key, leaf.shape, leaf.dtype)
            return leaf + (noise if self.additive else leaf * noise)

        return trees.map_random(noisy, attacker.key, attacker.model)


class SignFlip(Attack):
    """The attacker's own model with its sign flipped: −a θ."""

    reads_updates = False

    scale: float = option(1.0, "factor on the negated weights")

    def forge(self, attacker: Attacker) -> Tree:
        return trees.scale(attacker.model, -self.scale)


class Random(Attack):
    """A fresh initialisation, new each round."""

    reads_updates = False

    def forge(self, attacker: Attacker) -> Tree:
        fresh = trees.floats(attacker.network.init(attacker.key))
        return {collection: fresh[collection] for collection in attacker.model}


class Dynamic(Attack):
    """noise, sign_flip or random, drawn each round by each attacker."""

    reads_updates = False

    scale: float = option(Noise.scale, "the noise's standard deviation", ge=0)
    additive: bool = option(Noise.additive, "add the noise, instead of scaling it by the weight")

    def forge(self, attacker: Attacker) -> Tree:
        choice, key = jax.random.split(attacker.key)
        attacks = (Noise(scale=self.scale, additive=self.additive), SignFlip(), Random())
        turn = jax.random.randint(choice, (), 0, len(attacks))
        return lax.switch(turn, [attack.forge for attack in attacks], attacker.replace(key=key))


class Head(Attack):
    """The attacker's own model with its final layer times −5, which the logits score cannot see."""

    reads_updates = False

    scale: float = option(-5.0, "factor on the final layer")

    def check(self, network: Model) -> None:
        if not network.final_parameters:
            raise InputError(
                "The head attack needs a final layer that is sent, and it is frozen or personal. "
                "Choose another attack.name."
            )

    def forge(self, attacker: Attacker) -> Tree:
        def scaled(path: Any, leaf: Array) -> Array:
            is_final = trees.path_name(path) in attacker.network.final_parameters
            return self.scale * leaf if is_final else leaf

        return attacker.model | {"params": jax.tree.map_with_path(scaled, attacker.model["params"])}


class NonFinite(Attack):
    """Every weight NaN, infinite, or one given number."""

    reads_updates = False

    value: Literal["nan", "inf"] | float = option("nan", "what to send, such as 1e30")

    def forge(self, attacker: Attacker) -> Tree:
        return optax.tree.full_like(attacker.model, float(self.value))
