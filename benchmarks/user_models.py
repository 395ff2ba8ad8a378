"""Models as a user would write them."""

import flax.linen as nn
from jax import Array


class UserCNN(nn.Module):
    """The paper's CNN, with each ReLU before its pooling."""

    num_classes: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        for channels in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(channels, (5, 5))(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(512)(x.reshape(len(x), -1)))
        return nn.Dense(self.num_classes)(nn.Dropout(0.5, deterministic=not train)(x))


class PflCNN(nn.Module):
    """The model of pfl-research's CIFAR-10 benchmark (Granqvist et al., 2024)."""

    num_classes: int
    dropout: float = 0.5

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        for channels in (32, 64):
            x = nn.relu(nn.Conv(channels, (3, 3), padding="VALID")(x))
        x = nn.Dropout(self.dropout / 2, deterministic=not train)(nn.max_pool(x, (2, 2), (2, 2)))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(self.num_classes, name="head")(x)


class Assorted(nn.Module):
    """Two stages of a depthwise, a pointwise, a grouped and a dilated layer."""

    num_classes: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        def layer(x: Array, width: int, size: int, stride: int = 1, **options: int) -> Array:
            margin = options.get("kernel_dilation", 1) * (size // 2)
            x = nn.Conv(width, (size, size), stride, margin, use_bias=False, **options)(x)
            return nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))

        x = layer(x, 32, 3)
        for width in (64, 128):
            x = layer(x, width // 2, 3, 2, feature_group_count=width // 2)
            x = layer(x, width, 1)
            x = layer(x, width, 3, feature_group_count=4)
            x = x + layer(x, width, 3, kernel_dilation=2)
        return nn.Dense(self.num_classes, name="head")(x.mean(axis=(1, 2)))
