"""An attack on the final layer alone."""

from typing import Any

import jax
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.models.adapter import Model
from lightyear_jax.stages import Attack, Attacker, option


class Head(Attack):
    """θ with its final layer times −5, which the logits score cannot see."""

    reads_updates = False

    scale: float = option(-5.0, "factor on the final layer")

    def check(self, network: Model) -> None:
        if not network.final_parameters:
            raise InputError(
                "The head attack needs a final layer that is sent, and it is frozen or personal. "
                "Choose another attack.name."
            )

    def forge(self, attacker: Attacker) -> Tree:
        def scaled(path: Any, leaf: Array) -> Array:
            is_final = trees.path_name(path) in attacker.network.final_parameters
            return self.scale * leaf if is_final else leaf

        return attacker.model | {"params": jax.tree.map_with_path(scaled, attacker.model["params"])}
