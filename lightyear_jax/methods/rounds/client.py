"""A client at work."""

from typing import Any

from flax import struct
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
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


class Trained(struct.PyTreeNode):
    """Stacks of what the clients bring to `send`. An absent one's model is its `start`.

    Attributes:
      start, model: the variables before and after this round's training.
      poisoned: under an attack on data, the second models that attackers send in place of theirs.
      report: what each client's `train` reported.

    Change its `model` to send something else than what was trained:

    >>> trained = Trained(start={"params": 1.0}, model={"params": 3.0})
    >>> trained.replace(model=trees.scale(trained.model, 0.5)).model
    {'params': 1.5}
    """

    start: Variables
    model: Variables
    poisoned: Variables | None = None
    report: Tree = None
