"""DFedSAM (Shi et al., 2023)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Client, option
from lightyear_jax.methods.parts.gossip import Gossip


class DFedSam(Gossip):
    """DFedAvg with each gradient taken at w + ρ w² ⊙ g / ‖|w| ⊙ g‖, or at w + ρ g/‖g‖."""

    train_defaults: ClassVar[Mapping[str, Any]] = {
        "optimizer": "sgd",
        "lr": 0.01,
        "lr_decay": 0.95,
        "momentum": 0.99,
        "weight_decay": 5e-4,
    }

    rho: float = option(0.01, "the radius of the ascent step", ge=0)
    adaptive: bool = option(True, "scale the ascent by the weights' magnitudes")

    def train(self, client: Client) -> Client:
        def ascend(params: Tree, grads: Tree) -> Tree:
            def scaled(tree: Tree) -> Tree:
                return (
                    jax.tree.map(lambda w, g: jnp.abs(w) * g, params, tree)
                    if self.adaptive
                    else tree
                )

            direction = scaled(grads)
            return trees.add(params, scaled(direction), self.rho / (trees.norm(direction) + 1e-12))

        return client.replace(optimizer=client.trainer.new_optimizer(client.model)).fit(
            probe=ascend
        )
