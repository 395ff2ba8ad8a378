"""Compression between peers, which do not know the model that a neighbour started from."""

import math
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.exchange import Exchange
from lightyear_jax.links.traffic import Traffic
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.methods.rounds.turn import Turn
from lightyear_jax.stages import Context, Messages
from lightyear_jax.stages.compression import Compression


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
    def of(cls, facts: RunFacts, message: Variables) -> Self:
        compression = facts.pipeline.compression
        if compression.consensus is None:
            contraction = compression.contraction(trees.count(message["params"]))
            compression = compression.replace(consensus=math.sqrt(contraction))
        return cls(compression, facts.clients if facts.dynamic else facts.slots, facts.dynamic)

    def init(self, params: Tree, rows: int) -> Tree:
        """The first models follow from the seed. `heard` counts what a peer has of each sender."""
        counts = {"sent": jnp.zeros(rows, jnp.int32)}
        return {"copy": params, "heard": jnp.zeros((rows, self.links), jnp.int32), **counts}

    def published(
        self, turn: Turn, state: Tree, messages: Messages, context: Context
    ) -> tuple[Messages, Tree]:
        """The messages with the new copies as their parameters, and the state with them too."""
        owed = messages.replace(starts={**messages.starts, "params": state["copy"]})
        models = self.compression.apply(turn.derived("compression"), None, owed, context)[0].models
        sound = messages.present & context.each(trees.is_finite, models["params"])
        copy = trees.where(sound, models["params"], state["copy"])
        return messages.replace(models=models), state | {
            "copy": copy,
            "sent": state["sent"] + sound,
        }

    def judged(self, turn: Turn, state: Tree, params: Tree) -> Tree:
        """Each peer's own parameters, as the rule gets them. An attacker's copy is a forgery."""
        return trees.where(turn.attackers, params, state["copy"])

    def stepped(self, params: Tree, judged: Tree, combined: Tree) -> Tree:
        if not self.compression.error_feedback:
            return combined
        assert self.compression.consensus is not None
        return trees.add(params, trees.subtract(combined, judged), self.compression.consensus)

    def traffic(
        self, state: Tree, exchange: Exchange, sent: Array, plain: int, message: Variables
    ) -> tuple[Traffic, Tree]:
        """A link also carries the updates that its receiver missed, or the whole copy if less."""
        size = self.compression.message_bytes(plain, message)
        update = self.compression.message_bytes(0, {"params": message["params"]})
        rows, neighbours = jnp.arange(len(sent))[:, None], exchange.neighbours
        columns = neighbours if self.by_id else jnp.arange(self.links)[None]
        latest = state["sent"][neighbours]
        missed = jnp.maximum(latest - state["heard"][rows, columns] - 1, 0)
        afresh = sent & (missed > max(0, plain - size) // update)
        in_turn = sent & ~afresh
        counts = [(in_turn.sum(), size), ((missed * in_turn).sum(), update), (afresh.sum(), plain)]
        heard = state["heard"].at[rows, columns].max(latest * exchange.mask)
        return Traffic.of(counts), state | {"heard": heard}
