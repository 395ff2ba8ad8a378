"""The protocol that every method follows."""

from typing import Any, TypeAlias

from flax import struct
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods.rounds.federation import Federation

Info: TypeAlias = dict[str, Any]
"""A round's diagnostics: `bytes_sent`, and for some methods `accepted`, `scores` and more."""


class State(struct.PyTreeNode):
    """What a method carries between rounds.

    Attributes:
      round: how many rounds are done.
      per_client: stacks, sharded over devices. `model` holds each client's own collections.
      shared: replicated. `model` holds the collections that all clients have in common.
    """

    round: Array
    per_client: dict[str, Tree]
    shared: dict[str, Tree]


class Method(struct.PyTreeNode):
    """Pure functions that run a federation, under any `jit`, `vmap` or `scan`.

    A method is a pytree whose leaves are its float options.
    """

    clients: int = struct.field(pytree_node=False)

    def init(self, key: Array, federation: Federation) -> State:
        raise NotImplementedError

    def step(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        """One round. The round's number is folded into `key`, so one key serves a whole run."""
        raise NotImplementedError

    def global_model(self, state: State) -> Variables:
        """The server's model, or the mean of the peers' models."""
        raise NotImplementedError

    def client_models(self, state: State) -> Variables:
        """Each client's own model, as a stack of [clients, ...]."""
        common, own = self.model_parts(state)
        return {**trees.repeat(common, self.clients), **trees.take(own, slice(self.clients))}

    def model_parts(self, state: State) -> tuple[Variables, Variables]:
        """The collections that all clients have in common, and a padded stack of their own."""
        return state.shared.get("model", {}), state.per_client.get("model", {})
