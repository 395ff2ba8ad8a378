"""The paper's CNN, as a user would write it."""

import flax.linen as nn
from jax import Array


class UserCNN(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        for channels in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(channels, (5, 5))(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(512)(x.reshape(len(x), -1)))
        return nn.Dense(self.num_classes)(nn.Dropout(0.5, deterministic=not train)(x))
