"""The coordinate-wise trimmed mean (Yin et al., 2018)."""

from functools import partial
from typing import Self

from jax import Array

from lightyear_jax import aggregators
from lightyear_jax.aggregators.vectors import MAJORITY
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Cohort
from lightyear_jax.methods.parts.tolerance import TolerantRule
from lightyear_jax.methods.rounds.rule import RunFacts


class TrimmedMean(TolerantRule):
    """The mean of each coordinate over the finite models, without its f largest and f smallest."""

    def resolve(self, facts: RunFacts) -> Self:
        return super().resolve(facts).replace(f=self.tolerated(facts, MAJORITY))

    def weigh(self, cohort: Cohort) -> Array:
        return trees.normalised(cohort.finite)

    def aggregate(self, stack: Tree, weights: Tree) -> Tree:
        assert self.f is not None
        return trees.by_coordinate(
            partial(aggregators.trimmed_mean, f=self.f, mask=weights > 0), stack
        )
