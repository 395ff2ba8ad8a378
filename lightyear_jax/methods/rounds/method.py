"""The protocol that every method follows."""

from typing import Required, TypedDict

from flax import struct
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.traffic import Traffic
from lightyear_jax.methods.rounds.federation import Federation


class Info(TypedDict, total=False):
    """A round's diagnostics. Each kind of round gives the keys that it has.

    Attributes:
      bytes_sent: read it outside `jit`, with `int()` or `.total`.
      neighbours, accepted, scores: [clients, degree], from a peer rule that selects.
      cohort, weights: [cohort] ids and weights, from a server.
      present: flags of the clients, or of the cohort, that took part, if any can be absent.
      best_step: the t that each kernel evolution chose.

    >>> int(Info(bytes_sent=4 * 1000)["bytes_sent"])
    4000
    """

    bytes_sent: Required[Traffic | Array | int]
    neighbours: Array
    accepted: Array
    scores: Array
    cohort: Array
    weights: Array
    present: Array
    best_step: Array


class State(struct.PyTreeNode):
    """What a method carries between rounds.

    Attributes:
      round: how many rounds are done.
      per_client: stacks, sharded over devices. `model` holds each client's own collections.
      shared: replicated. `model` holds the collections that all clients have in common.

    >>> state = State(0, per_client={}, shared={"model": "old", "velocity": 0.0})
    >>> state.advanced(shared={"model": "new"})
    State(round=1, per_client={}, shared={'model': 'new', 'velocity': 0.0})
    """

    round: Array
    per_client: dict[str, Tree]
    shared: dict[str, Tree]

    def updated(self, per_client: Tree = None, shared: Tree = None) -> "State":
        """With these entries replaced."""
        return self.replace(
            per_client=self.per_client | (per_client or {}), shared=self.shared | (shared or {})
        )

    def advanced(self, per_client: Tree = None, shared: Tree = None) -> "State":
        """The same, a round later."""
        return self.updated(per_client, shared).replace(round=self.round + 1)


class Method(struct.PyTreeNode):
    """Pure functions that run a federation, under any `jit`, `vmap` or `scan`.

    A method is a pytree whose leaves are its float options. `run` also takes any other object
    with `init`, `step`, `global_model` and `client_models`.

    >>> import jax
    >>> from lightyear_jax import build
    >>> method, federation = build({"method.name": "fedavg", "data.clients": 3})
    >>> state = jax.eval_shape(method.init, jax.random.key(0), federation)
    >>> jax.eval_shape(method.client_models, state)["params"]["head"]["bias"].shape
    (3, 10)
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
        own = trees.take(own, slice(self.clients))
        return dict(trees.joined(own, trees.repeat(common, self.clients)))

    def model_parts(self, state: State) -> tuple[Variables, Variables]:
        """The variables that all clients have in common, and a padded stack of their own."""
        return state.shared.get("model", {}), state.per_client.get("model", {})
