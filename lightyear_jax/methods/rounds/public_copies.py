"""Compression between peers, which do not know the model that a neighbour started from."""

import math
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.exchange import Links
from lightyear_jax.methods.rounds.needs import Facts
from lightyear_jax.stages.compression import Compression
from lightyear_jax.stages.stage import Context, Messages


class PublicCopies(struct.PyTreeNode):
    """CHOCO-SGD (Koloskova, Stich and Jaggi, 2019), around any peer rule.

    A peer and its neighbours hold a copy x̂ of its model. It sends Q(θ − x̂), which all add to x̂.
    The rule works on the copies, and θ takes γ times the step that it gives x̂. Without error
    feedback θ becomes that result itself, as in DCD-PSGD (Tang et al., 2018).

    Attributes:
      links: how many senders a peer keeps count of: its slots, or on a dynamic graph every client.
    """

    compression: Compression
    links: int = struct.field(pytree_node=False)
    by_id: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, compression: Compression, facts: Facts) -> Self:
        assert facts.graph is not None
        links = facts.clients if facts.dynamic else facts.graph[0].shape[2]
        return cls(compression, links, facts.dynamic)

    def init(self, params: Tree) -> Tree:
        """The first models follow from the seed. `heard` counts what a peer has of each sender."""
        heard = jnp.zeros((trees.length(params), self.links), jnp.int32)
        return {"copy": params, "heard": heard, "sent": heard[:, 0]}

    def published(
        self, key: Array, state: Tree, messages: Messages, context: Context
    ) -> tuple[Messages, Tree]:
        """The messages with the new copies as their parameters, and the state with them too."""
        owed = messages.replace(starts={**messages.starts, "params": state["copy"]})
        models = self.compression.apply(key, None, owed, context)[0].models
        sound = messages.present & context.each(trees.is_finite, models["params"])
        copy = trees.where(sound, models["params"], state["copy"])
        return messages.replace(models=models), state | {
            "copy": copy,
            "sent": state["sent"] + sound,
        }

    def stepped(self, params: Tree, judged: Tree, combined: Tree) -> Tree:
        if not self.compression.error_feedback:
            return combined
        rate = self.compression.consensus
        if rate is None:
            rate = math.sqrt(self.compression.contraction(trees.count(trees.row_shapes(params))))
        return trees.add(params, trees.subtract(combined, judged), rate)

    def traffic(
        self, state: Tree, links: Links, plain: int, message: Variables
    ) -> list[tuple[Array, int]]:
        """A link also carries the updates that its receiver missed, or the whole copy if less."""
        size = self.compression.message_bytes(plain, message)
        update = self.compression.message_bytes(0, {"params": message["params"]})
        latest = state["sent"][links.neighbours]
        missed = jnp.maximum(latest - state["heard"][self._places(links)] - 1, 0)
        afresh = links.sent & (missed > max(0, plain - size) // update)
        in_turn = links.sent & ~afresh
        return [(in_turn, size), (missed * in_turn, update), (afresh, plain)]

    def noted(self, state: Tree, links: Links) -> Tree:
        """With what has been heard."""
        latest = state["sent"][links.neighbours]
        return state | {"heard": state["heard"].at[self._places(links)].max(latest * links.heard)}

    def _places(self, links: Links) -> tuple[Array, Array]:
        rows = jnp.arange(len(links.sent))[:, None]
        return rows, links.neighbours if self.by_id else jnp.arange(self.links)[None]
