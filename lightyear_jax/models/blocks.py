"""Pieces that several models share."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


def halve(x: Array) -> Array:
    """2×2 max-pooling, with a cheaper gradient than `nn.max_pool`'s.

    `jnp.max` will not do: its gradient is 0/0 if the compiler recomputes `x` with other rounding.
    """

    def larger(pairs: Array, axis: int) -> Array:
        first, second = jnp.unstack(pairs, axis=axis)
        return jnp.where(first < second, second, first)

    batch, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return larger(larger(x.reshape(batch, height // 2, 2, width // 2, 2, channels), 2), 3)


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
