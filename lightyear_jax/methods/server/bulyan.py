"""Bulyan (El Mhamdi, Guerraoui and Rouault, 2018)."""

from functools import partial
from typing import Self

from jax import Array

from lightyear_jax.aggregators.coordinates import around_median
from lightyear_jax.aggregators.selection import BULYAN, bulyan_choice
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Cohort
from lightyear_jax.methods.parts.tolerance import TolerantRule
from lightyear_jax.methods.rounds.rule import RunFacts


class Bulyan(TolerantRule):
    """Of Krum's first n − 2f choices, the mean of the n − 4f values nearest each median."""

    scores_by_krum = True

    def resolve(self, facts: RunFacts) -> Self:
        return super().resolve(facts).replace(f=self.tolerated(facts, BULYAN))

    def weigh(self, cohort: Cohort) -> Array:
        assert self.f is not None
        return trees.normalised(bulyan_choice(cohort.vectors, self.f))

    def aggregate(self, stack: Tree, weights: Tree) -> Tree:
        assert self.f is not None
        return trees.by_coordinate(partial(around_median, drop=2 * self.f, mask=weights > 0), stack)
