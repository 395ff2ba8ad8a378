"""The bound on attackers that a robust rule is told."""

from lightyear_jax.aggregators.vectors import Bound
from lightyear_jax.methods import ServerRule, option
from lightyear_jax.methods.rounds.rule import RunFacts, Traits, roster_of


class TolerantRule(ServerRule):
    """A rule that is told how many attackers to withstand."""

    copies_a_client = 2.5

    f: int | None = option(
        None, "attackers to withstand; unset: as many as a cohort expects, or 1", traced=True, ge=0
    )

    @property
    def attackers_withstood(self) -> int | None:
        return self.f

    def inputs(self, facts: RunFacts) -> int:
        """How many messages reach it in a round."""
        return facts.pipeline.defence.inputs(self.cohort_size(facts.clients))

    def tolerated(self, facts: RunFacts, bound: Bound) -> int:
        """f, if the inputs are enough for it. Unset, it follows `defence.f`."""
        f, n = self.f if self.f is not None else facts.pipeline.defence.f, self.inputs(facts)
        if f is None:
            f = roster_of(Traits.of(self), facts.clients, facts.attackers).withstood
        inputs = "clients" if n == self.cohort_size(facts.clients) else "buckets"
        bound.refuse_beyond(type(self).__name__, "method.f", n, f, inputs)
        return f
