"""Which clients take part in a round, and in what role."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import keys
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.stages import Messages

_MOST_SHUFFLED = 100_000  # changing it would change the cohorts of stored runs


class Turn(NamedTuple):
    """The clients `ids`, which are the `rows` of the federation's stacks, in one round."""

    key: Array
    round: Array
    federation: Federation
    ids: Array
    rows: Array | slice = slice(None)

    @classmethod
    def of_cohort(cls, key: Array, round: Array, federation: Federation, size: int) -> "Turn":
        ids = sample_cohort(key, round, federation.clients, size)
        return cls(key, round, federation, ids, slice(size) if size == federation.clients else ids)

    @property
    def attackers(self) -> Array:
        return self.federation.attackers[self.rows] & (
            self.round + 1 >= self.federation.attack_start
        )

    @property
    def honest(self) -> Array:
        return (self.ids < self.federation.clients) & ~self.attackers

    def seeds(self, purpose: str) -> Array:
        return keys.per_client(keys.derive(self.key, purpose, self.round), self.ids)

    def messages(self, models: Tree, starts: Tree) -> Messages:
        sizes = self.federation.train.size[self.rows]
        return Messages(models, starts, self.ids, sizes, self.ids < self.federation.clients)


def sample_cohort(key: Array, round: Array, clients: int, size: int) -> Array:
    """[size] distinct client ids, in order."""
    if size == clients:
        return jnp.arange(clients)
    key = keys.derive(key, "cohort", round)
    if clients <= _MOST_SHUFFLED or 8 * size > clients:
        return jnp.sort(keys.shuffled(key, clients, clients)[:size])
    # The first distinct draws, at a cost that follows the cohort. Too few has odds under 1e-50.
    draws = jax.random.randint(key, (2 * size + 64,), 0, clients)
    order = jnp.argsort(draws)
    repeats = jnp.diff(draws[order], prepend=-1) == 0
    return jnp.sort(draws[order][jnp.lexsort((order, repeats))[:size]])


def check_cohort(size: int, clients: int) -> None:
    if size > clients:
        raise InputError(
            f"A round would sample {size} clients, and there are {clients}. "
            "Lower method.clients_per_round."
        )
