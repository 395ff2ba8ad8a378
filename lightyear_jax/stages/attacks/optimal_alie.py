"""A little is enough, searched against the rule in use (Allouah et al., 2023)."""

from jax import Array

from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack
from lightyear_jax.stages.attack import Receivers
from lightyear_jax.stages.attacks import line_search
from lightyear_jax.stages.attacks.crowd import Crowd


class OptimalAlie(Attack):
    """The update μ + τσ, with the τ that takes each receiver farthest from μ."""

    tries: int = line_search.tries_option()
    stride: float = line_search.stride_option()

    def tailor(self, key: Array, receivers: Receivers) -> Tree:
        crowd = Crowd.of(receivers.messages, receivers.honest)
        line = (0 * crowd.mean, crowd.deviation)
        return line_search.farthest(receivers, crowd, *line, self.tries, self.stride)
