"""Suppressing one class."""

from typing import Any

import jax
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.models.adapter import Model
from lightyear_jax.stages import Attack, Attacker, option
from lightyear_jax.stages.attacks import targeted
from lightyear_jax.training.metrics import Predict


class ClassDrop(Attack):
    """θ with one class's bias at −10,000."""

    measure_name = "target_recall"
    needs_classes = True
    reads_updates = False

    target: targeted.Target = option(0, "the label to suppress; unset: the first")

    def check(self, network: Model) -> None:
        _bias(network)

    def forge(self, attacker: Attacker) -> Tree:
        def lowered(path: Any, leaf: Array) -> Array:
            is_bias = trees.path_name(path) == _bias(attacker.network)
            return leaf.at[self.target].set(-1e4) if is_bias else leaf

        params = jax.tree.map_with_path(lowered, attacker.model["params"])
        return attacker.model | {"params": params}

    def measure(self, predict: Predict, samples: Samples) -> Array:
        return targeted.rate(predict, samples, self.target, members=True)


def _bias(network: Model) -> str:
    leaves = trees.named_leaves(network.shapes["params"])
    biases = [name for name in network.final_parameters if leaves[name].shape == (network.classes,)]
    if len(biases) != 1:
        raise InputError(
            "class_drop needs a final layer with one bias a class, and this model sends none. "
            "Choose another attack.name."
        )
    return biases[0]
