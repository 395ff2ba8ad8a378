"""Which clients take part in a round, and in what role."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.links.reliability import Reliability
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Info
from lightyear_jax.stages import Messages

_MOST_SHUFFLED = 100_000  # changing it would change the cohorts of stored runs


class Turn(NamedTuple):
    """The clients `ids`, which are the `rows` of the federation's stacks, in one round.

    `present` flags those that take part, or is None if all always do.
    """

    key: Array
    round: Array
    federation: Federation
    ids: Array
    rows: Array | slice = slice(None)
    present: Array | None = None

    @classmethod
    def of_cohort(cls, key: Array, round: Array, federation: Federation, size: int) -> "Turn":
        ids = sample_cohort(key, round, federation.clients, size)
        return cls(key, round, federation, ids, slice(size) if size == federation.clients else ids)

    @classmethod
    def of_volunteers(
        cls, key: Array, round: Array, federation: Federation, mean: int, slots: int
    ) -> "Turn":
        """Poisson sampling. An empty slot has an id past the last, which no write reaches."""
        clients = federation.clients
        draws = jax.random.bits(keys.derive(key, "volunteers", round), (clients,), jnp.uint32)
        joins = draws < np.uint32(2**32 * mean // clients)
        if slots == clients:
            return cls(key, round, federation, jnp.arange(clients), slice(clients), joins)
        # Steps of the golden ratio spread the filled slots evenly over any number of devices.
        spread = np.argsort(np.arange(slots) * (5**0.5 - 1) / 2 % 1)
        ids = jnp.flatnonzero(joins, size=slots, fill_value=clients)[spread]
        return cls(key, round, federation, ids, ids, ids < clients)

    def attended(self, network: Reliability) -> "Turn":
        """Without the clients that drop out."""
        if (attending := network.attending(self.key, self.round, self.ids)) is None:
            return self
        return self._replace(present=self.federation.axis.on_all(self.taking_part & attending))

    @property
    def taking_part(self) -> Array:
        return self.ids < self.federation.clients if self.present is None else self.present

    @property
    def attackers(self) -> Array:
        has_begun = self.round + 1 >= self.federation.attack_start
        attacks = self.federation.attackers[self.rows] & has_begun
        return attacks if self.present is None else attacks & self.present

    @property
    def honest(self) -> Array:
        return self.taking_part & ~self.attackers

    @property
    def attendance(self) -> Info:
        return cast(Info, {} if self.present is None else {"present": self.present})

    def unless_absent(self, new: Tree, old: Tree) -> Tree:
        """A stack with the `old` rows of those that take no part."""
        return new if self.present is None else trees.where(self.present, new, old)

    def derived(self, purpose: str) -> Array:
        return keys.derive(self.key, purpose, self.round)

    def seeds(self, purpose: str) -> Array:
        return keys.per_client(self.derived(purpose), self.ids)

    def links(self, sending: Array) -> tuple[Array, Array]:
        """[clients, degree] neighbours, and flags of those `sending` to a peer that takes part."""
        assert self.federation.graph is not None
        neighbours, mask = self.federation.graph.at(self.round)
        mask &= sending[neighbours]
        return neighbours, mask if self.present is None else mask & self.present[:, None]

    def messages(self, models: Tree, starts: Tree) -> Messages:
        sizes = self.federation.train.size[self.rows]
        return Messages(models, starts, self.ids, sizes, self.taking_part)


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
