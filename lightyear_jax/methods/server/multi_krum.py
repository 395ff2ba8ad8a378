"""Multi-Krum (Blanchard et al., 2017)."""

from typing import Self

from jax import Array

from lightyear_jax.aggregators.selection import KRUM, krum_choice
from lightyear_jax.core import trees
from lightyear_jax.methods import Cohort
from lightyear_jax.methods.parts.tolerance import TolerantRule
from lightyear_jax.methods.rounds.rule import RunFacts


class MultiKrum(TolerantRule):
    """The mean of the n − f models that Krum scores best."""

    scores_by_krum = True

    def resolve(self, facts: RunFacts) -> Self:
        return super().resolve(facts).replace(f=self.tolerated(facts, KRUM))

    def weigh(self, cohort: Cohort) -> Array:
        assert self.f is not None
        return trees.normalised(krum_choice(cohort.vectors, self.f, keep=None))
