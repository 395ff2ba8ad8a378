"""U-Net (Ronneberger et al., 2015), padded so that masks keep the images' size."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core.options import option
from lightyear_jax.models.zoo.blocks import batch_norm, conv, halve


class DoubleConv(nn.Module):
    channels: int
    norm: str = "batch"

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for _ in range(2):
            x = conv(self.channels, 3, sides=x.ndim - 2)(x)
            x = batch_norm(train)(x) if self.norm == "batch" else nn.GroupNorm(1)(x)
            x = nn.relu(x)
        return x


def enlarge(x: Array, *sides: int) -> Array:
    return jax.image.resize(x, (len(x), *sides, x.shape[-1]), "bilinear")  # type: ignore[no-any-return]


class UNet(nn.Module):
    """An encoder and a bilinear decoder, joined at each scale. Logits are per pixel or voxel."""

    num_classes: int
    width: int = option(64, "channels at full resolution", ge=1)
    depth: int = option(4, "how often the image is halved", ge=1, le=14)
    norm: Literal["batch", "group"] = option("batch", "normalisation after each convolution")

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        skips = []
        for level in range(self.depth):
            skips.append(DoubleConv(self.width << level, self.norm)(x, train))
            x = halve(skips[-1])
        x = DoubleConv(self.width << self.depth, self.norm)(x, train)
        for skip in reversed(skips):
            _, *sides, channels = skip.shape
            x = enlarge(conv(channels, 1, sides=len(sides))(x), *sides)
            x = DoubleConv(channels, self.norm)(jnp.concatenate([skip, x], axis=-1), train)
        return nn.Dense(self.num_classes, name="head")(x)
