"""FedFomo (Zhang et al., 2021)."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods import Peer, PeerRule, option
from lightyear_jax.methods.rounds.gathering import Gathering, Scorer
from lightyear_jax.methods.rounds.rule import RunFacts


class FedFomo(PeerRule):
    """Average the models θ_j by max(0, w_j), where w_j = (L(θ°) − L(θ_j))/‖θ_j − θ°‖.

    θ° is the own model before its last training, and L the validation loss. A peer downloads the
    models of highest affinity P_ij, which starts as I and gains w_j. Its own is a candidate too.
    Its memory is its row of P − I.
    """

    _hidden = (*PeerRule._hidden, "clients")

    downloads: int = option(5, "models that a peer weighs, with its own among them", ge=1)
    explore: float = option(0.3, "chance in round 1 that a download is random", ge=0, le=1)
    explore_decay: float = option(0.05, "how much that chance falls each round", ge=0)
    clients: int = struct.field(pytree_node=False, default=0)

    def resolve(self, facts: RunFacts) -> Self:
        if not facts.validation_sizes.any():
            raise InputError("fedfomo weighs models on validation data. Give data.split some.")
        return self.replace(clients=facts.clients)

    def new_memory(self, key: Array, model: Variables) -> Tree:
        return jnp.zeros(self.clients, jnp.float32)

    def scorer(self, peer: Peer) -> Scorer:
        before, start = peer.loss(peer.start), peer.trainer.model.join(peer.start)["params"]

        def gain(model: Variables) -> Array:
            distance = trees.distance(peer.trainer.model.join(model)["params"], start)
            return jnp.where(distance > 0, (before - peer.loss(model)) / distance, 0)

        return gain

    def requested(self, gathering: Gathering) -> Array:
        return self._candidates(gathering)[:, 1:]

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        scores = gathering.scores(self.scorer)
        gains = self._gains(gathering, scores)
        weights = jax.vmap(trees.normalised)(jnp.maximum(gains, 0))[:, 1:]
        own = self.shared_floats(gathering.peers.model)
        return gathering.exchange.mix(own, weights), weights, scores

    def remembered(
        self, gathering: Gathering, weights: Array, scores: Array, models: Variables
    ) -> Tree:
        ids = _ids(gathering)
        return gathering.peers.memory.at[ids[:, :1], ids].add(self._gains(gathering, scores))

    def _gains(self, gathering: Gathering, scores: Array) -> Array:
        """[clients, 1 + degree] w_j, the own first. Zero for a model that is unseen or broken."""
        own = gathering.each_validating(lambda peer: self.scorer(peer)(peer.model))
        gains = jnp.column_stack([jnp.where(self._candidates(gathering)[:, 0], own, 0), scores])
        return jnp.where(jnp.isfinite(gains), gains, 0)

    def _candidates(self, gathering: Gathering) -> Array:
        """[clients, 1 + degree] flags, the own first."""

        def chosen(key: Array, ids: Array, offered: Array, affinity: Array, round: Array) -> Array:
            offered = jnp.append(True, offered)
            affinity = affinity[ids].at[0].add(1)
            luck = jax.vmap(jax.random.uniform)(keys.per_client(keys.derive(key, "luck"), ids))
            chance = self.explore - self.explore_decay * round
            explored = jax.random.bernoulli(key, chance.clip(0, 1), (self.downloads,)).sum()
            best = offered & (_ranks(luck, -affinity, ~offered) < self.downloads - explored)
            return offered & (_ranks(luck, ~best, ~offered) < self.downloads)

        peers, ids = gathering.peers, _ids(gathering)
        return jax.vmap(chosen)(gathering.keys, ids, gathering.offered, peers.memory, peers.round)


def _ids(gathering: Gathering) -> Array:
    neighbours = gathering.exchange.neighbours
    return jnp.column_stack([jnp.arange(len(neighbours)), neighbours])


def _ranks(*criteria: Array) -> Array:
    """From 0, by the last criterion first."""
    return jnp.lexsort(criteria).argsort()
