"""LEAF's model of the next character (Caldas et al., 2018)."""

import flax.linen as nn
from jax import Array

from lightyear_jax.core.options import option


class LSTM(nn.Module):
    """An embedding of integer tokens, stacked LSTMs, and a head on the last position."""

    num_classes: int
    vocab_size: int
    embedding: int = option(8, "numbers that stand for a token", ge=1)
    hidden: int = option(256, "width of each LSTM", ge=1)
    depth: int = option(2, "how many LSTMs are stacked", ge=1, le=16)

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(self.vocab_size, self.embedding)(tokens)
        for _ in range(self.depth):
            x = nn.RNN(nn.OptimizedLSTMCell(self.hidden))(x)
        return nn.Dense(self.num_classes, name="head")(x[:, -1])
