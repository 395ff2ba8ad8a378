"""DenseNet-121 (Huang et al., 2017)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core.options import option
from lightyear_jax.models.zoo.blocks import batch_norm, conv, stem_pool


class DenseNet121(nn.Module):
    """Stages in which each layer reads the channels of all the layers before it."""

    num_classes: int
    growth: int = option(32, "channels that each layer adds", ge=1)
    depths: tuple[int, ...] = option((6, 12, 24, 16), "layers in each stage", ge=1, le=100)

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        def activate(x: Array) -> Array:
            return nn.relu(batch_norm(train)(x))

        x = stem_pool(activate(conv(2 * self.growth, 7, 2)(x)))
        for stage, depth in enumerate(self.depths):
            if stage:
                x = conv(x.shape[-1] // 2, 1)(activate(x))
                if min(x.shape[1:3]) > 1:  # small images run out of pixels to pool
                    x = nn.avg_pool(x, (2, 2), (2, 2))
            for _ in range(depth):
                narrow = conv(4 * self.growth, 1)(activate(x))
                x = jnp.concatenate([x, conv(self.growth, 3)(activate(narrow))], axis=-1)
        return nn.Dense(self.num_classes, name="head")(activate(x).mean(axis=(1, 2)))
