"""Sign flipping."""

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker, option


class SignFlip(Attack):
    """−a θ."""

    reads_updates = False

    scale: float = option(1.0, "factor on the negated weights")

    def forge(self, attacker: Attacker) -> Tree:
        return trees.scale(attacker.model, -self.scale)
