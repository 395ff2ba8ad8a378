"""A backdoor, by a patch (Gu, Dolan-Gavitt and Garg, 2017) or by blending (Chen et al., 2017)."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.models.adapter import Model
from lightyear_jax.stages import Attack, option
from lightyear_jax.stages.attacks import targeted
from lightyear_jax.training.metrics import Predict

Position = Literal["bottom_right", "bottom_left", "top_right", "top_left", "centre"]
_BRIGHT, _CONTRAST = 3.0, 2.0  # of the patch and of the pattern, in standard deviations


class Backdoor(Attack):
    """The round's starting model, trained to map images that carry a trigger to one class."""

    measure_name = "attack_success"
    needs_classes = True

    target: targeted.Target = option(0, "the label that the trigger should give; unset: the first")
    patch: int = option(3, "side of the patch, in pixels", ge=1)
    share: float = option(0.5, "share of each batch that gets the trigger", gt=0, le=1)
    trigger: Literal["patch", "blend"] = option(
        "patch", "a bright square, or a faint pattern over the whole image"
    )
    position: Position | tuple[int, int] = option(
        "bottom_right", "where the patch lies, or its first row and column", ge=0
    )
    opacity: float | None = option(
        None, "the trigger's share of a pixel; unset: 1, or 0.1 to blend", traced=True, gt=0, le=1
    )
    persistent: bool = option(False, "peers keep their backdoored model as their own")

    @property
    def persists(self) -> bool:
        return self.persistent

    @property
    def unused(self) -> set[str]:
        return {"patch", "position"} if self.trigger == "blend" else set()

    def check(self, network: Model) -> None:
        if network.takes_tokens:
            raise InputError("The data is tokens, and a backdoor draws on pixels. Choose another.")
        if self.trigger == "blend":
            return
        image = network.input_shape[-3:]  # each slice of a volume gets the patch
        if self.patch >= min(image[:2]):
            raise InputError(f"attack.patch = {self.patch} covers an image of {image}. Lower it.")
        if np.any(np.add(self._corner(*image[:2]), self.patch) > image[:2]):
            raise InputError(
                f"At attack.position = {list(self.position)}, a patch of {self.patch} leaves an "
                f"image of {image}. Move it up or to the left."
            )

    def poison(self, x: Array, y: Array, classes: int) -> tuple[Array, Array]:
        chosen = jnp.diff(jnp.floor(jnp.arange(len(x) + 1) * self.share)) > 0
        return trees.where(chosen, (self._triggered(x), jnp.full_like(y, int(self.target))), (x, y))  # type: ignore[no-any-return]

    def measure(self, predict: Predict, samples: Samples) -> Array:
        """How often the trigger turns another class into the target."""
        return targeted.rate(
            lambda x: predict(self._triggered(x)), samples, self.target, members=False
        )

    def _triggered(self, x: Array) -> Array:
        if self.trigger == "blend":
            signs = np.random.RandomState(0).choice([-1, 1], (1, *x.shape[1:]))  # a frozen stream
            opacity = 0.1 if self.opacity is None else self.opacity
            return (1 - opacity) * x + opacity * jnp.asarray(_CONTRAST * signs, x.dtype)
        top, left = self._corner(*x.shape[-3:-1])
        square = np.s_[..., top : top + self.patch, left : left + self.patch, :]
        opacity = 1.0 if self.opacity is None else self.opacity
        return x.at[square].set((1 - opacity) * x[square] + opacity * _BRIGHT)

    def _corner(self, height: int, width: int) -> tuple[int, int]:
        """The patch's first row and column."""
        if not isinstance(self.position, str):
            return self.position
        bottom, right = height - self.patch, width - self.patch
        if self.position == "centre":
            return bottom // 2, right // 2
        return bottom * ("bottom" in self.position), right * ("right" in self.position)
