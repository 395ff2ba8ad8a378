"""Random weights."""

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker


class Random(Attack):
    """A fresh initialisation, new each round."""

    reads_updates = False

    def forge(self, attacker: Attacker) -> Tree:
        fresh = trees.floats(attacker.network.init(attacker.key))
        return {collection: fresh[collection] for collection in attacker.model}
