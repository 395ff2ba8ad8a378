"""Dissensus (He, Karimireddy and Jaggi, 2022)."""

import jax
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, option
from lightyear_jax.stages.attack import Receivers


class Dissensus(Attack):
    """To receiver i, θ_i − ε Σ_k W_ik (θ_k − θ_i)/b_i, which at ε = 1 cancels its average."""

    reads_updates = False

    epsilon: float = option(1.5, "factor on the reversed pull of the honest neighbours")

    def tailor(self, key: Array, receivers: Receivers) -> Tree:
        pulls = trees.subtract(receivers.consensus, receivers.own)
        return jax.vmap(trees.add)(receivers.own, pulls, -self.epsilon * receivers.odds)
