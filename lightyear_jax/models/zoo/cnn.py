"""The convolutional network of the LIGHTYEAR paper."""

import flax.linen as nn
from jax import Array

from lightyear_jax.core.options import option
from lightyear_jax.models.zoo.blocks import batch_norm, halve


class CNN(nn.Module):
    """Blocks of 5×5 convolution, ReLU and 2×2 max-pooling; a dense layer, dropout and the head.

    On volumes, the convolutions are 3×3×3 and the pooling 2×2×2.
    """

    num_classes: int
    channels: tuple[int, ...] = option((32, 64), "channels of each block", ge=1)
    hidden: int = option(512, "width of the dense layer", ge=1)
    dropout: float = option(0.5, "dropout rate before the head", ge=0, lt=1)
    batch_norm: bool = option(False, "add BatchNorm after each convolution")

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        for channels in self.channels:
            x = nn.Conv(channels, (5, 5) if x.ndim == 4 else (3, 3, 3))(x)
            if self.batch_norm:
                x = batch_norm(train)(x)
            x = nn.relu(halve(x))  # pooling first gives the same result on a quarter of the pixels
        x = nn.relu(nn.Dense(self.hidden)(x.reshape(len(x), -1)))
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(self.num_classes, name="head")(x)
