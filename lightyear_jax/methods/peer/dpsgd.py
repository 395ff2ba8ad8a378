"""D-PSGD (Lian et al., 2017)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Client, option
from lightyear_jax.methods.parts.gossip import Gossip
from lightyear_jax.methods.rounds.gathering import Gathering
from lightyear_jax.methods.rounds.rule import RunFacts


class DPsgd(Gossip):
    """Decentralised SGD: an epoch and then an average, or w_i ← Σ_j W_ij w_j − η g_i(w_i)."""

    train_defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "sgd", "lr": 0.1, "batch_size": 10}

    form: Literal["epoch", "original"] = option("epoch", "original takes one minibatch a round")

    def resolve(self, facts: RunFacts) -> Self:
        if self.form == "epoch":
            return self
        reason = (
            "the original D-PSGD sends its weights before it trains, so what acts on training or "
            "on updates has nothing to act on. Set method.form = epoch, or attack weights."
        )
        facts.pipeline.refuse(reason, of_updates=True)
        facts.pipeline.refuse_poison(reason)
        if facts.trainer.options.epochs != 1:
            raise InputError("The original D-PSGD takes one minibatch a round. Unset train.epochs.")
        return self

    def train(self, client: Client) -> Client:
        return client.fit(one_batch=self.form == "original")

    def outgoing(self, start: Tree, trained: Tree) -> Tree:
        return start if self.form == "original" else trained

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        if self.form == "epoch":
            return super().combine(gathering)
        peers = gathering.peers
        start, trained = self.shared_floats(peers.start), self.shared_floats(peers.model)
        scores = gathering.scores(self.scorer)
        weights = gathering.weights(self.weigh, scores)
        mixed = gathering.exchange.mix(start, weights)
        # Adding a step to a mixed BatchNorm variance could make it negative: buffers only mix.
        step = trees.subtract(trained["params"], start["params"])
        buffers = gathering.exchange.mix(trained, weights)
        return {**buffers, "params": trees.add(mixed["params"], step)}, weights, scores
