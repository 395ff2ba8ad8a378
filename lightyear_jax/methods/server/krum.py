"""Krum and multi-Krum (Blanchard et al., 2017)."""

from typing import Self

from jax import Array

from lightyear_jax.aggregators.selection import KRUM, krum_choice
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.methods import Cohort, option
from lightyear_jax.methods.parts.tolerance import TolerantRule
from lightyear_jax.methods.rounds.rule import RunFacts


class Krum(TolerantRule):
    """Keep the model with the least sum of squared distances to its n − f − 2 nearest."""

    scores_by_krum = True

    keep: int = option(1, "average this many of the best, as multi-Krum does", traced=True, ge=1)

    def resolve(self, facts: RunFacts) -> Self:
        n, f = self.inputs(facts), self.tolerated(facts, KRUM)
        if self.keep > n - f:
            raise InputError(f"method.keep = {self.keep} exceeds n − f = {n} − {f}. Lower it.")
        return super().resolve(facts).replace(f=f)

    def weigh(self, cohort: Cohort) -> Array:
        assert self.f is not None
        return trees.normalised(krum_choice(cohort.vectors, self.f, self.keep))
