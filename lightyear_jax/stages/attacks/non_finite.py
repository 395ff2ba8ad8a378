"""A broken client."""

from typing import Literal

import optax

from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker, option


class NonFinite(Attack):
    """Every weight NaN, infinite, or one given number."""

    reads_updates = False

    value: Literal["nan", "inf"] | float = option("nan", "what to send, such as 1e30")

    def forge(self, attacker: Attacker) -> Tree:
        return optax.tree.full_like(attacker.model, float(self.value))
