"""DFedAvgM (Sun, Li and Wang, 2022)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lightyear_jax.methods import Client
from lightyear_jax.methods.parts.gossip import Gossip


class DFedAvgM(Gossip):
    """DFedAvg with heavy-ball momentum, which starts from zero each round."""

    train_defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "sgd", "lr": 0.01, "momentum": 0.9}

    def train(self, client: Client) -> Client:
        return client.replace(optimizer=client.trainer.new_optimizer(client.model)).fit()
