"""The bound on attackers that a robust rule is told."""

from lightyear_jax.core.errors import InputError
from lightyear_jax.methods import ServerRule, option
from lightyear_jax.methods.rounds.rule import RunFacts


class TolerantRule(ServerRule):
    """A rule that is told how many attackers to withstand."""

    copies_a_client = 2.5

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
