"""A little is enough (Baruch, Baruch and Goldberg, 2019)."""

from statistics import NormalDist
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker, Messages, option
from lightyear_jax.stages.stage import Senders


class Alie(Attack):
    """The honest mean minus z honest standard deviations, a coordinate at a time."""

    reads_updates = False

    z: Literal["paper"] | float = option(1.0, "how many standard deviations")

    def resolve(self, senders: Senders) -> Self:
        """The paper's z is Φ⁻¹((n − f − s)/(n − f)), with s = ⌊n/2⌋ + 1 − f."""
        if self.z != "paper":
            return self
        n, f = senders.count, senders.attackers
        if not 0 < (supporters := n // 2 + 1 - f) < n - f:
            raise InputError(
                f"attack.z = paper needs 3 clients a round, of which at most half attack, and "
                f"{f} of {n} do. Give attack.z a number."
            )
        return self.replace(z=NormalDist().inv_cdf((n - f - supporters) / (n - f)))

    def observe(self, messages: Messages, honest: Array) -> Tree:
        def shifted(stack: Array) -> Array:
            mean = trees.weighted_sum(stack, trees.normalised(honest))
            variance = trees.weighted_sum((stack - mean[None]) ** 2, trees.normalised(honest))
            return jnp.asarray(mean - jnp.asarray(self.z) * jnp.sqrt(variance))

        return jax.tree.map(shifted, messages.models)

    def forge(self, attacker: Attacker) -> Tree:
        return attacker.observed
