"""Krum and multi-Krum (Blanchard et al., 2017)."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.options import option
from lightyear_jax.methods.rounds.cohort import Cohort, squared_distances
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.methods.rounds.server_round import ServerRule


class TolerantRule(ServerRule):
    """A rule that is told how many attackers to withstand."""

    f: int | None = option(
        None, "attackers to withstand; unset: as many as a cohort expects, or 1", traced=True, ge=0
    )

    def tolerated(self, facts: RunFacts, spare: int) -> int:
        """f, if a cohort has more than 2f + `spare` clients."""
        n = self.cohort_size(facts.clients)
        f = max(1, -(-facts.attackers * n // facts.clients)) if self.f is None else self.f
        if n <= 2 * f + spare:
            most = (n - spare - 1) // 2
            lower = f"Set method.f to {most} or less, or use" if most >= 0 else "Use"
            raise InputError(
                f"With f = {f}, {type(self).__name__} needs more than {2 * f + spare} clients a "
                f"round, and there are {n}. {lower} more clients."
            )
        return f

    def working_copies(self, facts: RunFacts) -> int:
        return 5 * self.cohort_size(facts.clients) // 2


class Krum(TolerantRule):
    """Keep the model with the least sum of squared distances to its n − f − 2 nearest."""

    keep: int = option(1, "average this many of the best, as multi-Krum does", traced=True, ge=1)

    def resolve(self, facts: RunFacts) -> Self:
        n, f = self.cohort_size(facts.clients), self.tolerated(facts, spare=2)
        if self.keep > n - f:
            raise InputError(f"method.keep = {self.keep} exceeds n − f = {n} − {f}. Lower it.")
        return super().resolve(facts).replace(f=f)

    def weigh(self, cohort: Cohort) -> Array:
        assert self.f is not None
        finite, n = cohort.finite, len(cohort.ids)
        others = finite[None] & ~jnp.eye(n, dtype=bool)
        distances = jnp.where(others, squared_distances(cohort.matrix(cohort.updates)), jnp.inf)
        nearest = jnp.arange(n) < jnp.minimum(n - self.f - 2, finite.sum() - 1)
        scores = jnp.where(nearest[None], jnp.sort(distances, axis=1), 0).sum(1)
        ranks = jnp.lexsort((scores, ~finite)).argsort()
        return trees.normalised(finite & (ranks < self.keep))
