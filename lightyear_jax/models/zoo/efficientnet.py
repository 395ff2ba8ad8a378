"""EfficientNet-B0 (Tan and Le, 2019)."""

import math

import flax.linen as nn
from jax import Array

from lightyear_jax.core.options import option
from lightyear_jax.models.zoo.blocks import batch_norm, conv

# Expansion, window, stride, channels and blocks of each stage.
_STAGES = [
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 5, 2, 40, 2),
    (6, 3, 2, 80, 3),
    (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
]


class InvertedBottleneck(nn.Module):
    expansion: int
    window: int
    stride: int
    channels: int
    skip_rate: float

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        wide = x.shape[-1] * self.expansion
        y = nn.silu(batch_norm(train)(conv(wide, 1)(x))) if self.expansion > 1 else x
        y = nn.silu(batch_norm(train)(conv(wide, self.window, self.stride, groups=wide)(y)))
        squeezed = nn.Dense(max(1, x.shape[-1] // 4))(y.mean(axis=(1, 2), keepdims=True))
        y = y * nn.sigmoid(nn.Dense(wide)(nn.silu(squeezed)))
        y = batch_norm(train)(conv(self.channels, 1)(y))
        if self.stride > 1 or x.shape != y.shape:
            return y  # type: ignore[no-any-return]
        return x + nn.Dropout(self.skip_rate, (1, 2, 3), deterministic=not train)(y)  # type: ignore[no-any-return]


class EfficientNetB0(nn.Module):
    """Inverted bottlenecks with squeeze-and-excitation and stochastic depth."""

    num_classes: int
    width: float = option(1.0, "multiplier of the channels", gt=0)
    depth: float = option(1.0, "multiplier of the blocks in each stage", gt=0, le=16)
    dropout: float = option(0.2, "dropout rate before the head", ge=0, lt=1)

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        def scaled(channels: int) -> int:
            return 8 * max(1, round(channels * self.width / 8))

        blocks = [
            (expansion, window, 1 if index else stride, scaled(channels))
            for expansion, window, stride, channels, count in _STAGES
            for index in range(math.ceil(count * self.depth))
        ]
        x = nn.silu(batch_norm(train)(conv(scaled(32), 3, 2)(x)))
        for index, block in enumerate(blocks):
            x = InvertedBottleneck(*block, skip_rate=0.2 * index / len(blocks))(x, train)
        x = nn.silu(batch_norm(train)(conv(scaled(1280), 1)(x))).mean(axis=(1, 2))
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(self.num_classes, name="head")(x)
