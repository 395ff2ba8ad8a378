"""A client at work: local training, and the copy that it sends if it poisons its data."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flax import struct
from jax import Array

from lightyear_jax.compute.samples import Samples, Split, map_clients
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.stages import Attack
from lightyear_jax.training.trainer import Trainer


class Client(struct.PyTreeNode):
    """What a rule's `train` is given, and gives back changed.

    Attributes:
      round, rounds: this round's number, from 0, and how many are planned.
      samples: its training split.
      memory: what the rule keeps for this client between rounds.
      broadcast: what the rule keeps on the server.
      report: anything to hand the server beside the model.

    >>> from lightyear_jax.methods import PeerRule
    >>> class Noisy(PeerRule):
    ...     def train(self, client):
    ...         def add_noise(grads, key):
    ...             return optax.tree.add_scale(grads, 0.01, optax.tree.random_like(key, grads))
    ...         return client.fit(transform=add_noise)
    ...     def weigh(self, peer, scores):
    ...         return peer.metropolis_weights()
    >>> import optax
    >>> from lightyear_jax import build
    >>> method, federation = build({}, method=Noisy())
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
        """Train for a round. `penalty(params)` adds to the loss, and `transform(grads)` or
        `transform(grads, key)` edits each gradient.
        """
        model, optimizer = self.trainer.fit(
            self.key, self.model, self.optimizer, self.samples, self.round, **hooks
        )
        return self.replace(model=model, optimizer=optimizer)


def train_clients(
    train: Callable[..., Tree],
    trainer: Trainer,
    attack: Attack,
    federation: Federation,
    split: Split,
    attackers: Array,
    *stacks: Tree,
    shared: tuple[Tree, ...] = (),
) -> tuple[Variables, Tree]:
    """Stacks of the models to send, and of all else that training gives.

    `train(trainer, samples, *rows, *shared)` returns both for one client. Under an attack on data,
    attackers train a second time for the model that they send.
    """
    each = partial(map_clients, federation.axis, shared=shared)
    models, rest = each(partial(train, trainer), split, *stacks)
    if not attack.poisons_data or (federation.poisoners and federation.poisoners.is_empty):
        return models, rest
    poisoner = trainer.replace(poison=partial(attack.poison, classes=trainer.model.classes))
    only = (attackers, federation.poisoners)
    poisoned = each(lambda *arguments: train(poisoner, *arguments)[0], split, *stacks, only=only)
    return trees.where(attackers, poisoned, models), rest
