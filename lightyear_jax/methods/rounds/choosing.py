"""A `Selection` at work: what it is told, whom it polls, and what is noted of the chosen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.errors import refusing
from lightyear_jax.core.options import resolved
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.traffic import payload
from lightyear_jax.methods.rounds.method import Info, State
from lightyear_jax.methods.rounds.sampling import Participants
from lightyear_jax.methods.rounds.server_round import ServerRound
from lightyear_jax.methods.selection import Candidates, Selection
from lightyear_jax.training.trainer import Trainer

HISTORY = "selection history"
"""Its entry in the shared state."""


class OfFunction(Selection):
    function: Any = resolved()

    def __call__(self, key: Array, clients: Candidates) -> Array:
        return self.function(key, clients)  # type: ignore[no-any-return]


def first(selection: Selection, clients: int) -> Tree:
    counts = dict.fromkeys(["turns", "last"], jnp.zeros(clients, int))
    memory = jax.tree.map(jnp.asarray, selection.first_memory())
    return counts | {"losses": jnp.zeros(clients), "memory": memory}


@dataclass
class Choosing:
    """`round_of` gives this round, as it would be with some participants."""

    selection: Selection
    round_of: Callable[[Participants], ServerRound]

    def __post_init__(self) -> None:
        self._polls: list[ServerRound] = []

    def played(
        self, count: int, play: Callable[[ServerRound], tuple[State, Info]]
    ) -> tuple[State, Info]:
        nobody = self.round_of(Participants(jnp.zeros(1, int), slice(1)))
        history, clock = nobody.shared[HISTORY], nobody.pipeline.clock
        sizes = nobody.federation.train.size[: nobody.federation.clients]
        seconds = jnp.asarray(clock.turn) if clock else jnp.zeros(len(sizes))
        clients = Candidates(nobody.number, count, sizes, seconds, poll=self._poll, **history)
        clients = replace(clients, memory=self.selection.remember(clients))
        priorities = jnp.asarray(self.selection(nobody.key("selection"), clients), jnp.float32)
        with refusing("method.selection must return a number for each client."):
            chex.assert_equal_shape([priorities, sizes])
        priorities = jnp.where(jnp.isnan(priorities), -jnp.inf, priorities)
        ids = jnp.sort(lax.top_k(priorities, count)[1])
        round = self.round_of(Participants(ids, ids))
        round.follow(self._polls)
        state, info = play(round)
        losses = clients.losses
        if self.selection.reads_losses:
            found = jnp.sqrt(_mean_losses(round, power=2))
            is_known = round.heard & jnp.isfinite(found)
            losses = losses.at[ids].set(jnp.where(is_known, found, losses[ids]))
        history = {"turns": clients.turns.at[ids].add(1), "losses": losses}
        history |= {"last": clients.last.at[ids].set(round.number), "memory": clients.memory}
        return state.updated(shared={HISTORY: history}), info

    def _poll(self, ids: Array) -> Array:
        round = self.round_of(Participants(ids, ids))
        round.count(round.present, payload(round.shared["model"]))
        round.work(round.sizes / 3)
        round.wait()
        self._polls.append(round)
        return jnp.where(round.present, _mean_losses(round, power=1), -jnp.inf)


def _mean_losses(round: ServerRound, power: int) -> Array:
    """[n], on the training splits and under the models from before the round."""

    def mean(samples: Samples, own: Variables, trainer: Trainer, common: Variables) -> Array:
        losses = trainer.losses(common | own, samples)
        return samples.total(losses**power) / jnp.maximum(samples.size, 1)

    common, own = round.state.model_parts
    own = trees.take(own, round.participants.rows)
    return jnp.asarray(round.each(mean, own, on="train", shared=(round.trainer, common)))
