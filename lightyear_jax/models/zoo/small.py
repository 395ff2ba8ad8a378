"""The small models: an MLP, a CNN and an LSTM."""

import flax.linen as nn
from jax import Array

from lightyear_jax.core.options import option
from lightyear_jax.models.zoo.blocks import batch_norm, halve


class MLP(nn.Module):
    """A ReLU network over the flattened image, with weights N(0, 2/fan_in) and zero biases."""

    num_classes: int
    hidden: tuple[int, ...] | int = option((128,), "widths of the hidden layers", ge=1)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        he_normal = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
        x = x.reshape(len(x), -1)
        for width in (self.hidden,) if isinstance(self.hidden, int) else self.hidden:
            x = nn.relu(nn.Dense(width, kernel_init=he_normal)(x))
        return nn.Dense(self.num_classes, kernel_init=he_normal, name="head")(x)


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


class LSTM(nn.Module):
    """An embedding of integer tokens, stacked LSTMs, and a head on the last position.

    LEAF's model of the next character (Caldas et al., 2018).
    """

    num_classes: int
    vocab_size: int
    embedding: int = option(8, "numbers that stand for a token", ge=1)
    hidden: int = option(256, "width of each LSTM", ge=1)
    depth: int = option(2, "how many LSTMs are stacked", ge=1, le=16)
    every_position: bool | None = option(None, "a head at each position; next tokens set it")

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(self.vocab_size, self.embedding)(tokens)
        for _ in range(self.depth):
            x = nn.RNN(nn.OptimizedLSTMCell(self.hidden))(x)
        return nn.Dense(self.num_classes, name="head")(x if self.every_position else x[:, -1])
