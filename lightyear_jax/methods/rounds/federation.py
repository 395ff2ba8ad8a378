"""Everything that a run knows about its clients, as one pytree."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.compute.groups import Profile
from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.compute.samples import Samples, Split
from lightyear_jax.core.trees import Tree


class Graph(struct.PyTreeNode):
    """Whom each client hears from: [graphs, clients, degree] ids, and a mask of the real ones."""

    neighbours: Array
    mask: Array

    def at(self, round: Array) -> tuple[Array, Array]:
        index = round % len(self.neighbours)
        return self.neighbours[index], self.mask[index]


class Federation(struct.PyTreeNode):
    """The clients' data, their graph and who attacks.

    The client axis is padded to divide among the devices. The extra rows have no data and no edges.

    Attributes:
      train, validation, test: each client's own splits. A server's round may get listings.
      shared_validation: the server's validation set, for methods that use one.
      global_test: the source's test set, if it has one.
      graph: None for methods with a server.
      attackers: [clients] flags.
      rounds: the planned length of the run, which some schedules read.
      pretrained: weights that replace part of the initial model, or None.
      clients: how many clients are real.
      poisoners: in lockstep, the profile of the attackers' training splits.
      attack_start, attack_stop: the first and the last round of attack, from 1. None never stops.

    >>> from lightyear_jax import build
    >>> config = {"data.clients": 3, "data.partition": "iid", "data.samples_per_client": 100}
    >>> build(config)[1].train.size[:3].tolist()
    [50, 50, 50]
    """

    train: Split
    validation: Split
    test: Split
    shared_validation: Samples | None
    global_test: Samples | None
    graph: Graph | None
    attackers: Array
    rounds: Array
    pretrained: Tree
    clients: int = struct.field(pytree_node=False)
    axis: ClientAxis = struct.field(pytree_node=False)
    poisoners: Profile | None = struct.field(pytree_node=False, default=None)
    attack_start: Array | int = 1
    attack_stop: Array | int | None = None

    def is_attacked(self, round: Array) -> Array:
        """In this round, from 0."""
        has_ended = self.attack_stop is not None and round + 1 > self.attack_stop
        return (round + 1 >= self.attack_start) & jnp.logical_not(has_ended)

    @property
    def ids(self) -> Array:
        return jnp.arange(self.axis.padded(self.clients))

    @property
    def honest(self) -> Array:
        return (self.ids < self.clients) & ~self.attackers


def _without_stale_features(federation: Federation, **changes: Any) -> Federation:
    """Features hold only for the `pretrained` weights that made them."""

    def plain(node: Any) -> Any:
        return node.replace(features=None) if isinstance(node, Samples) else node

    if "pretrained" in changes:
        federation = jax.tree.map(plain, federation, is_leaf=lambda one: isinstance(one, Samples))
    return dataclasses.replace(federation, **changes)


Federation.replace = _without_stale_features  # type: ignore[assignment, method-assign]
