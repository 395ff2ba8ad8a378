"""Inner-product manipulation (Xie, Koyejo and Gupta, 2019)."""

from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker, Messages, option


class Ipm(Attack):
    """The honest clients' mean starting point, minus ε times their mean update."""

    epsilon: float = option(2.0, "factor on the reversed honest update")

    def observe(self, messages: Messages, honest: Array) -> Tree:
        stacks = (messages.starts, messages.models)
        before, after = trees.weighted_sum(stacks, trees.normalised(honest))
        return trees.add(before, trees.subtract(after, before), -self.epsilon)

    def forge(self, attacker: Attacker) -> Tree:
        return attacker.observed
