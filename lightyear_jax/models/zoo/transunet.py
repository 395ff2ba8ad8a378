"""TransUNet (Chen et al., 2021). The defaults are R50-ViT-B/16."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core.options import option
from lightyear_jax.models.zoo.blocks import MAX_DEPTH, batch_norm, conv, stem_pool
from lightyear_jax.models.zoo.unet import DoubleConv, enlarge
from lightyear_jax.models.zoo.vit import Encoder


class StandardisedConv(nn.Module):
    """A convolution with standardised weights, followed by GroupNorm."""

    channels: int
    size: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.channels)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        x = lax.conv_general_dilated(
            x,
            jax.nn.standardize(kernel, axis=(0, 1, 2)).astype(x.dtype),
            (self.stride,) * 2,
            [(self.size // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return nn.GroupNorm(math.gcd(32, self.channels))(x)  # type: ignore[no-any-return]


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = nn.relu(StandardisedConv(self.width, 1)(x))
        y = nn.relu(StandardisedConv(self.width, 3, self.stride)(y))
        y = StandardisedConv(4 * self.width, 1)(y)
        if x.shape != y.shape:
            x = StandardisedConv(4 * self.width, 1, self.stride)(x)
        return nn.relu(x + y)


class TransUNet(nn.Module):
    """A ResNet stem, a transformer over its last map, and a decoder with three skips."""

    num_classes: int
    stem: int = option(64, "channels of the ResNet's first stage", ge=1)
    stem_depths: tuple[int, int, int] = option(
        (3, 4, 9), "blocks in each ResNet stage", ge=1, le=MAX_DEPTH
    )
    width: int = option(768, "width of a token", ge=1)
    depth: int = option(12, "transformer blocks", ge=1, le=MAX_DEPTH)
    heads: int = option(12, "attention heads", ge=1)
    decoder: tuple[int, int, int, int] = option((256, 128, 64, 16), "decoder channels", ge=1)
    dropout: float = option(0.1, "dropout rate in the transformer", ge=0, lt=1)

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        skips = [x[..., :0]]  # the last decoder block has a size to reach, but nothing to join
        skips.append(nn.relu(StandardisedConv(self.stem, 7, 2)(x)))
        x = stem_pool(skips[-1])
        for stage, depth in enumerate(self.stem_depths):
            for index in range(depth):
                x = Bottleneck(self.stem << stage, 2 if stage and not index else 1)(x)
            skips.append(x)
        x = nn.Dense(self.width)(skips.pop())
        tokens = Encoder(self.depth, self.heads, self.dropout, 1e-6)(lax.collapse(x, 1, 3), train)
        x = nn.relu(batch_norm(train)(conv(2 * self.decoder[0], 3)(tokens.reshape(x.shape))))
        for channels, skip in zip(self.decoder, reversed(skips), strict=True):
            x = jnp.concatenate([enlarge(x, *skip.shape[1:3]), skip], axis=-1)
            x = DoubleConv(channels)(x, train)
        return nn.Conv(self.num_classes, (3, 3), name="head")(x)
