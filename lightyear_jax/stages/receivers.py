"""What an attack knows of those who hear it."""

from collections.abc import Callable
from dataclasses import dataclass

from jax import Array

from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.stages.stage import Messages
from lightyear_jax.training.trainer import Trainer


@dataclass(frozen=True)
class Receivers:
    """Each peer, or the one server. Stacks have a row for each, in the shape of a message.

    Attributes:
      messages, honest: what the round's clients sent, and flags of the honest ones.
      own: a stack of their models, before they hear anyone.
      consensus: a stack of the weighted mean of the honest models that each one hears.
      odds: the weight that each gives to honest senders over that to attackers, if it trusts all.
      rehearse: a stack of what the attackers might send each -> a stack of their next models. The
        rule's state stays, its random key is another, and its data is the attackers' in disguise.
      draw: (key, count) -> so many of the attackers' training samples.
      variables: a whole model, for the collections that are not sent.
    """

    messages: Messages
    honest: Array
    own: Tree
    consensus: Tree
    odds: Array
    rehearse: Callable[[Tree], Tree]
    draw: Callable[[Array, int], Samples]
    variables: Variables
    trainer: Trainer
    axis: ClientAxis
