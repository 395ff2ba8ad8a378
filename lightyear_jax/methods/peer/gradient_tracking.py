"""Gradient tracking (Nedić, Olshevsky and Shi, 2017), with local steps (Liu et al., 2023)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.traffic import payload
from lightyear_jax.methods import Client, Peer, PeerRule
from lightyear_jax.methods.parts import plain_sgd
from lightyear_jax.methods.rounds.gathering import Gathering
from lightyear_jax.methods.rounds.rule import RunFacts


class GradientTracking(PeerRule):
    """θ_i ← Σ_j W_ij (θ_j − Kη y_j), where y_i follows the mean gradient of all peers.

    A peer adds a correction c_i to each gradient. Then y_i = −Δ_i/(Kη), c_i += Σ_j W_ij y_j − y_i.
    With one step a round that is y_i ← Σ_j W_ij y_j + g_i − the last g_i. A message holds the
    trained θ_j and y_j, and an attack forges both. The paper steps after it mixes, which oscillates
    unless the rate is small.
    """

    train_defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "sgd", "lr": 0.01}
    selective = False
    copies_a_client = 4

    def resolve(self, facts: RunFacts) -> Self:
        plain_sgd.require(facts.trainer, "gradient_tracking's corrections")
        reason = "gradient_tracking sends two vectors, a model and its tracker. Use qg_momentum."
        facts.pipeline.refuse_tailoring(reason)
        facts.pipeline.refuse_tables(reason, "compression")
        return self

    def new_memory(self, key: Array, model: Variables) -> Tree:
        return trees.zeros_like(trees.floats(model["params"]))

    def train(self, client: Client) -> Client:
        return client.fit(transform=lambda grads: trees.add(grads, client.memory))

    def weigh(self, peer: Peer, scores: Array) -> Array:
        return peer.metropolis_weights()

    def remembered(
        self, gathering: Gathering, weights: Array, scores: Array, models: Variables
    ) -> Tree:
        peers, exchange = gathering.peers, gathering.exchange

        def trackers(ends: Variables) -> Tree:
            moves = trees.subtract(_parameters(peers.start), _parameters(ends))
            return jax.vmap(trees.scale)(moves, plain_sgd.inverse_spans(gathering))

        own = trackers(peers.model)
        mixed = replace(exchange, sent=trackers(exchange.sent)).mix(own, weights)
        return trees.add(peers.memory, trees.subtract(mixed, own))

    def message_bytes(self, shared: Variables) -> int:
        return payload(shared) + payload(shared["params"])


def _parameters(variables: Variables) -> Tree:
    return trees.floats(variables["params"])
