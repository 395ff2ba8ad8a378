"""The operations that each method needs, counted from its equations and its model's layers.

A layer is its multiplications for one image. A tap counts if it meets the image anywhere.
"""

from collections.abc import Sequence

import numpy as np

Layers = list[int]


def mlp() -> Layers:
    return [784 * 100, 100 * 10]


def cnn(classes: int, first: int = 32, second: int = 64, hidden: int = 512) -> Layers:
    return [
        28**2 * 25 * first,
        14**2 * 25 * first * second,
        7**2 * second * hidden,
        hidden * classes,
    ]


def resnet18(classes: int) -> Layers:
    """On 28×28 colour images. In the last stage, of one pixel, most taps never meet the image."""
    layers = [14**2 * 49 * 3 * 64, *[7**2 * 9 * 64**2] * 4]
    for side, width, first_taps, taps in [(4, 128, 9, 9), (2, 256, 9, 9), (1, 512, 4, 1)]:
        narrow = side**2 * width * width // 2
        layers += [first_taps * narrow, narrow, *[2 * taps * narrow] * 3]
    return [*layers, 512 * classes]


def densenet121(classes: int) -> Layers:
    """On 96×96 colour images."""
    layers, channels = [48**2 * 49 * 3 * 64], 64
    for side, depth in [(24, 6), (12, 12), (6, 24), (3, 16)]:
        layers += [side**2 * 128 * (channels + 32 * n + 9 * 32) for n in range(depth)]
        channels += 32 * depth
        if side > 3:
            channels //= 2
            layers.append(side**2 * 2 * channels**2)
    return [*layers, channels * classes]


def unet(classes: int) -> Layers:
    """On 64×64 grey images. At every level, pixels × channels² is the same."""
    level = 64**2 * 64**2
    down = [64**2 * 9 * 64, 9 * level, *[9 * level // 2 + 9 * level] * 4]
    return [*down, *[level // 2 + 18 * level + 9 * level] * 4, 64**2 * 64 * classes]


def forward(layers: Layers) -> int:
    return 2 * sum(layers)


def gradient(layers: Layers) -> int:
    """Forward, and back to each layer's weights and to its input, which the first one skips."""
    return 3 * forward(layers) - 2 * layers[0]


def lightyear(layers: Layers, train: Sequence[int], validation: Sequence[int], most: int) -> float:
    """An epoch each, and then every model's kernel on at most `most` of each client's images."""
    judged = len(train) * np.minimum(validation, most).sum()
    return float(sum(train) * gradient(layers) + judged * forward(layers))


def guard(layers: Layers, validation: Sequence[int]) -> float:
    """The loss of each midpoint and each prefix, if all neighbours agree."""
    return float((2 * len(validation) - 1) * sum(validation) * forward(layers))


def evolution(samples: int, solve: float) -> float:
    """One update of the MLP: half of its symmetric kernel, and eight candidates with their loss."""
    kernel = samples**2 * (784 + 100 + 100)
    return kernel + solve + samples * (forward(mlp()) + 8 * gradient(mlp()))


def products(samples: int, count: int) -> float:
    """Of ten classes' residuals with the kernel."""
    return count * 2 * 10 * samples**2
