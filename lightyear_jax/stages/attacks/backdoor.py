"""A patch backdoor (Gu, Dolan-Gavitt and Garg, 2017)."""

import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.models.adapter import Model
from lightyear_jax.stages import Attack, option
from lightyear_jax.stages.attacks import targeted
from lightyear_jax.training.metrics import Predict


class Backdoor(Attack):
    """The round's starting model, trained to map a bright corner patch to one class."""

    measure_name = "attack_success"

    target: int = option(0, "the class that the patch should give", ge=0)
    patch: int = option(3, "side of the patch, in pixels", ge=1)
    share: float = option(0.5, "share of each batch that is patched", gt=0, le=1)

    def check(self, network: Model) -> None:
        targeted.check(self.target, network)
        if self.patch >= min(network.input_shape[:2]):
            raise InputError(
                f"attack.patch = {self.patch} covers an image of {network.input_shape}. Lower it."
            )

    def poison(self, x: Array, y: Array, classes: int) -> tuple[Array, Array]:
        chosen = jnp.diff(jnp.floor(jnp.arange(len(x) + 1) * self.share)) > 0
        return trees.where(chosen, self._patched(x), x), trees.where(chosen, self.target + 0 * y, y)

    def measure(self, predict: Predict, samples: Samples) -> Array:
        """How often the patch turns another class into the target."""
        return targeted.rate(
            lambda x: predict(self._patched(x)), samples, self.target, members=False
        )

    def _patched(self, x: Array) -> Array:
        return x.at[:, -self.patch :, -self.patch :].set(3.0)  # in standard deviations
