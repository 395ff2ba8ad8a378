"""Pieces that several models share."""

import flax.linen as nn
from jax import Array

from lightyear_jax.core.errors import InputError

MAX_DEPTH = 200
"""Blocks in a stage. Each is traced and compiled, so a slip of the keyboard would take hours."""


def halve(x: Array) -> Array:
    if min(x.shape[1:-1]) < 2:
        raise InputError(
            "The model halves the images more often than their size allows. "
            "Give it fewer blocks, or raise data.size."
        )
    twos = (2,) * (x.ndim - 2)
    return nn.max_pool(x, twos, twos)  # type: ignore[no-any-return]


def conv(
    features: int,
    size: int,
    stride: int = 1,
    *,
    groups: int = 1,
    sides: int = 2,
    name: str | None = None,
) -> nn.Conv:
    """A convolution without a bias, padded evenly as PyTorch pads."""
    return nn.Conv(
        features,
        (size,) * sides,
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
