"""An attack is the stage at which attackers replace what they send."""

from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.errors import refusing
from lightyear_jax.core.options import option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.models.adapter import Model
from lightyear_jax.stages.stage import Context, Messages, Place, Stage
from lightyear_jax.training.metrics import Predict


class Attacker(struct.PyTreeNode):
    """One attacker, just trained, as it decides what to send.

    Attributes:
      round: this round's number, from 0.
      model, start: the float variables that are shared, after and before this round's training.
      observed: what the attack's `observe` returned.
      network: the model, with `init(key)`, `logits(variables, x)` and `classes`.

    >>> class FreeRide(Attack):
    ...     def forge(self, attacker):
    ...         return attacker.start
    >>> FreeRide().forge(Attacker(None, 0, {"params": 3.0}, {"params": 1.0}, None, None))
    {'params': 1.0}
    """

    key: Array
    round: Array
    model: Variables
    start: Variables
    observed: Tree
    network: Model = struct.field(pytree_node=False)


class Attack(Stage):
    """Define `forge` to corrupt the weights that are sent, `poison` the data, or both.

    Only the copy that an attacker sends is corrupted. Its own model trains normally.

    Attributes:
      measure_name: the key under which `measure` is reported.

    >>> class AllZeros(Attack):
    ...     def poison(self, x, y, classes):
    ...         return x, 0 * y
    >>> from lightyear_jax import build
    >>> method, federation = build({"attack.clients": 2}, attack=AllZeros())
    >>> int(federation.attackers.sum())
    2
    """

    place: ClassVar[Place] = "attack"
    measure_name: ClassVar[str | None] = None
    forges: ClassVar[bool] = False
    poisons_data: ClassVar[bool] = False

    negative_variance: bool = option(False, "let BatchNorm variances go negative")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.forges = cls.forge is not Attack.forge or cls.apply is not Attack.apply
        cls.poisons_data = cls.poison is not Attack.poison
        cls._hidden = Stage._hidden + (() if cls.forges else ("negative_variance",))

    def observe(self, messages: Messages, honest: Array) -> Tree:
        """What all attackers learn from the round's messages. `honest` has a flag for each."""
        return None

    def forge(self, attacker: Attacker) -> Variables:
        """What one attacker sends, in the shape of `attacker.model`."""
        return attacker.model

    def poison(self, x: Array, y: Array, classes: int) -> tuple[Array, Array]:
        """A batch of standardised images and labels, as an attacker trains on it."""
        return x, y

    def measure(self, predict: Predict, samples: Samples) -> Array:
        """A targeted attack's effect on one model."""
        raise NotImplementedError

    def apply(
        self, key: Array, state: Tree, messages: Messages, context: Context
    ) -> tuple[Messages, Tree]:
        # A cohort may hold no honest client. The attackers then observe each other.
        honest = context.honest & messages.present
        honest = jnp.where(honest.any(), honest, context.attackers)

        def repaired(path: Any, leaf: Array, like: Array) -> Array:
            is_variance = trees.path_name(path).endswith("/var") and path[0].key != "params"
            leaf = jnp.asarray(leaf, like.dtype)
            return jnp.abs(leaf) if is_variance and not self.negative_variance else leaf

        def send(attacks: Array, key: Array, own: Tree, start: Tree, observed: Tree) -> Tree:
            def forged() -> Tree:
                sent = self.forge(
                    Attacker(key, context.round, own, start, observed, context.network)
                )
                with refusing(
                    f"{type(self).__name__}.forge must return the shape of attacker.model."
                ):
                    chex.assert_trees_all_equal_shapes(sent, own)
                return jax.tree.map_with_path(repaired, sent, own)

            return lax.cond(attacks, forged, lambda: own)

        starts = messages.starts if self.reads_updates else None
        stacks = (context.attackers, messages.keys(key), messages.models, starts)
        sent = context.each(send, *stacks, shared=(self.observe(messages, honest),))
        return messages.replace(models=sent), state
