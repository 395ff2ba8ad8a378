"""LIGHTYEAR's aggregation."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods import Peer, option
from lightyear_jax.methods.rounds.gathering import Gathering

Form = Literal["code", "paper"]


def gamma_option(default: float = 0.95) -> Any:
    return option(default, "factor on the step towards the neighbours, once a round", gt=0, le=1)


def form_option() -> Any:
    return option("code", "the authors' code's form, or the paper's")


class Damping(NamedTuple):
    """θ_i ← θ_i + γᵗ Σ_{j∈S_i} (θ_j − θ_i) / (|S_i| + 1), over a selected set S_i.

    The paper's form divides by |S_i|, and starts from the previous aggregate instead of the
    just-trained θ_i. In both, a client with an empty S_i keeps its trained model.
    """

    gamma: float
    form: Form
    shared_floats: Callable[[Variables], Tree]

    def weight(self, round: Array, selected: Array) -> Array:
        """The weight of each of `selected` neighbours."""
        divisor = selected + 1 if self.form == "code" else jnp.maximum(selected, 1)
        return jnp.asarray(self.gamma**round / divisor)

    def base(self, peer: Peer, selected: Array) -> Tree:
        """The model that the step starts from, for one peer or for a stack."""
        if self.form == "code":
            return self.shared_floats(peer.model)
        return self.shared_floats(trees.where(selected > 0, peer.start, peer.model))

    def average(self, gathering: Gathering, chosen: Array) -> tuple[Tree, Array]:
        """The new stack and its weights, from [clients, degree] flags of every S_i."""
        peers, selected = gathering.peers, chosen.sum(1)
        weights = jnp.where(chosen, self.weight(peers.round, selected)[:, None], 0)
        return gathering.exchange.mix(self.base(peers, selected), weights), weights
