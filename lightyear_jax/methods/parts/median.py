"""The median of each coordinate."""

from functools import partial

from jax import Array

from lightyear_jax import aggregators
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Cohort, ServerRule


class MedianRule(ServerRule):
    """The median over the models of any weight: of the BatchNorm statistics, if not of Δ too."""

    copies_a_client = 2.5

    def weigh(self, cohort: Cohort) -> Array:
        return trees.normalised(cohort.finite)

    def aggregate(self, stack: Tree, weights: Tree) -> Tree:
        return trees.by_coordinate(partial(aggregators.median, mask=weights > 0), stack)
