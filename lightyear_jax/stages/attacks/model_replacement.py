"""Model replacement (Bagdasaryan et al., 2020)."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.options import declared, same_as
from lightyear_jax.core.trees import Tree
from lightyear_jax.models.adapter import Model
from lightyear_jax.stages import Attack, Attacker, Messages, option
from lightyear_jax.stages.attacks.backdoor import Backdoor, Position
from lightyear_jax.stages.attacks.targeted import Target
from lightyear_jax.training.metrics import Predict


class ModelReplacement(Attack):
    """θ + γ(X − θ)/f for a backdoored X, so that a mean of n models becomes about X."""

    measure_name = Backdoor.measure_name

    scale: float | None = option(
        None, "factor that the attackers share; unset: the number of senders", traced=True, gt=0
    )
    target: Target = same_as(Backdoor, "target")
    patch: int = same_as(Backdoor, "patch")
    share: float = same_as(Backdoor, "share")
    trigger: Literal["patch", "blend"] = same_as(Backdoor, "trigger")
    position: Position | tuple[int, int] = same_as(Backdoor, "position")
    opacity: float | None = same_as(Backdoor, "opacity")

    @property
    def backdoor(self) -> Backdoor:
        common = declared(Backdoor).keys() & declared(ModelReplacement).keys()
        return Backdoor(**{name: getattr(self, name) for name in common})

    @property
    def unused(self) -> set[str]:
        return self.backdoor.unused

    def check(self, network: Model) -> None:
        self.backdoor.check(network)

    def poison(self, x: Array, y: Array, classes: int) -> tuple[Array, Array]:
        return self.backdoor.poison(x, y, classes)

    def measure(self, predict: Predict, samples: Samples) -> Array:
        return self.backdoor.measure(predict, samples)

    def observe(self, messages: Messages, honest: Array) -> Tree:
        """γ/f. In a cohort of attackers alone, all count as observed."""
        n, f = messages.present.sum(), (messages.present & ~honest).sum()
        return (n if self.scale is None else self.scale) / jnp.where(f > 0, f, n)

    def forge(self, attacker: Attacker) -> Tree:
        start = attacker.start["params"]
        update = trees.subtract(attacker.model["params"], start)
        return attacker.model | {"params": trees.add(start, update, attacker.observed)}
