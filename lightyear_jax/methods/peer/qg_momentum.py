"""Quasi-global momentum (Lin et al., 2021)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import optax
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods import Client, Peer, PeerRule, option
from lightyear_jax.methods.parts import plain_sgd
from lightyear_jax.methods.rounds.gathering import Gathering
from lightyear_jax.methods.rounds.rule import RunFacts


class QgMomentum(PeerRule):
    """Step along g + βm, and average; then m ← βm + (1 − β)(θ − θ⁺)/(Kη), over the whole round."""

    train_defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "sgd", "lr": 0.01}
    selective = False

    momentum: float = option(0.9, "share of the momentum that is applied, and kept", ge=0, lt=1)

    def resolve(self, facts: RunFacts) -> Self:
        plain_sgd.require(facts.trainer, "qg_momentum's estimates")
        return self

    def new_memory(self, key: Array, model: Variables) -> Tree:
        return trees.zeros_like(trees.floats(model["params"]))

    def train(self, client: Client) -> Client:
        return client.fit(transform=lambda grads: trees.add(grads, client.memory, self.momentum))

    def weigh(self, peer: Peer, scores: Array) -> Array:
        return peer.metropolis_weights()

    def remembered(
        self, gathering: Gathering, weights: Array, scores: Array, models: Variables
    ) -> Tree:
        peers = gathering.peers
        moves = trees.subtract(*trees.floats((peers.start["params"], models["params"])))
        directions = jax.vmap(trees.scale)(moves, plain_sgd.inverse_spans(gathering))
        return optax.tree.update_moment(directions, peers.memory, self.momentum, 1)
