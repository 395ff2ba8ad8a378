"""A client at work: local training, and the copy that it sends if it poisons its data."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flax import struct
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.core.federation import Samples
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.network.attacks import Attack
from lightyear_jax.training.trainer import Trainer


class Client(struct.PyTreeNode):
    """What a rule's `train` is given, and gives back changed.

    Attributes:
      round, rounds: this round's number, from 0, and how many are planned.
      samples: its training split.
      memory: what the rule keeps for this client between rounds.
      broadcast: what the rule keeps on the server.
      report: anything to hand the server beside the model.
    """

    key: Array
    round: Array
    rounds: Array
    trainer: Trainer
    samples: Samples
    model: Variables
    optimizer: Tree
    memory: Tree = None
    broadcast: Tree = None
    report: Tree = None

    @property
    def params(self) -> Tree:
        """The model's float parameters."""
        return trees.floats(self.model["params"])

    def fit(self, **hooks: Any) -> "Client":
        """Train for a round. `penalty(params)` adds to the loss; `transform` edits gradients."""
        model, optimizer = self.trainer.fit(
            self.key, self.model, self.optimizer, self.samples, self.round, **hooks
        )
        return self.replace(model=model, optimizer=optimizer)


def train_and_poison(
    train: Callable[[Client], Client], client: Client, attack: Attack, attacks: Array
) -> tuple[Client, Variables | None]:
    """The trained client, and under a data attack the model that it sends instead."""
    trained = train(client)
    if not attack.poisons_data:
        return trained, None
    poison = partial(attack.poison, classes=client.trainer.model.classes)
    poisoner = client.replace(trainer=client.trainer.replace(poison=poison))
    return trained, lax.cond(attacks, lambda: train(poisoner).model, lambda: trained.model)


def proximal(anchor: Tree, strength: Array | float) -> Callable[[Tree], Array]:
    """The penalty (strength/2) ‖w − anchor‖²."""

    def penalty(params: Tree) -> Array:
        gap = trees.subtract(params, anchor)
        return strength / 2 * trees.dot(gap, gap)

    return penalty
