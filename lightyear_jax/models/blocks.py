"""Pieces that several models share."""

import flax.linen as nn
from jax import Array


def halve(x: Array) -> Array:
    """2×2 max-pooling. Written as a reshape, its gradient is cheaper than `nn.max_pool`'s."""
    batch, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def conv(
    features: int, size: int, stride: int = 1, *, groups: int = 1, name: str | None = None
) -> nn.Conv:
    """A convolution without a bias, padded evenly as PyTorch pads."""
    return nn.Conv(
        features,
        (size, size),
        stride,
        padding=size // 2,
        feature_group_count=groups,
        use_bias=False,
        kernel_init=nn.initializers.variance_scaling(2.0, "fan_in", "normal"),
        name=name,
    )


def batch_norm(train: bool, name: str | None = None) -> nn.BatchNorm:
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, name=name)


def stem_pool(x: Array) -> Array:
    return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))  # type: ignore[no-any-return]
