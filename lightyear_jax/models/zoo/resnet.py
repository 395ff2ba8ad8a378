"""ResNet-18 and ResNet-50 (He et al., 2016), with layers named as timm names them."""

from typing import ClassVar

import flax.linen as nn
from jax import Array

from lightyear_jax.core.options import option
from lightyear_jax.models.zoo.blocks import MAX_DEPTH, batch_norm, conv, stem_pool


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        plan = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            plan = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        y = x
        for index, layer in enumerate(plan, 1):
            y = batch_norm(train, f"bn{index}")(conv(*layer, name=f"conv{index}")(y))
            y = nn.relu(y) if index < len(plan) else y
        if self.stride > 1 or x.shape != y.shape:
            x = conv(y.shape[-1], 1, self.stride, name="downsample_0")(x)
            x = batch_norm(train, "downsample_1")(x)
        return nn.relu(x + y)


class ResNet18(nn.Module):
    """A residual network of basic blocks."""

    bottleneck: ClassVar[bool] = False

    num_classes: int
    width: int = option(64, "channels of the first stage", ge=1)
    depths: tuple[int, ...] = option((2, 2, 2, 2), "blocks in each stage", ge=1, le=MAX_DEPTH)

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x = stem_pool(nn.relu(batch_norm(train, "bn1")(conv(self.width, 7, 2, name="conv1")(x))))
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                name = f"layer{stage + 1}_{index}"
                x = Block(self.width << stage, stride, self.bottleneck, name=name)(x, train)
        return nn.Dense(self.num_classes, name="head")(x.mean(axis=(1, 2)))


class ResNet50(ResNet18):
    """A residual network of bottleneck blocks."""

    bottleneck: ClassVar[bool] = True

    depths: tuple[int, ...] = option((3, 4, 6, 3), "blocks in each stage", ge=1, le=MAX_DEPTH)
