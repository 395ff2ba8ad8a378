"""Choosing how to convolve one group of channels, from the shapes alone.

Costs are rough nanoseconds on one core, fitted to timings of lone layers. Only their order matters.
They are never measured at run time, so that a run repeats to the bit.
"""

import itertools
import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar

from jax import Array

from lightyear_jax.compute.cpu.convolutions import depthwise, direct, patches, winograd
from lightyear_jax.compute.cpu.windows import Window
from lightyear_jax.compute.multilinear import Form

OUTPUT, INPUT, FILTER = range(3)


@dataclass(frozen=True)
class Convolution(Form):
    """Its slots are the output, the input and the filter.

    Attributes:
      per_channel: the filter is [..., 1, channels], and each channel meets only its own.
    """

    window: Window
    per_channel: bool = False
    per_image: ClassVar[tuple[bool, ...]] = (True, True, False)

    def shape(self, slot: int, *others: tuple[int, ...]) -> tuple[int, ...]:
        images, other = others
        if slot == FILTER:
            return (*self.window.taps, 1 if self.per_channel else other[-1], images[-1])
        if slot == INPUT:
            return (images[0], *self.window.sizes, other[-1 if self.per_channel else -2])
        return (images[0], *self.window.outputs, other[-1])

    def compute(self, slot: int, *others: Array) -> Array:
        shapes = [other.shape for other in others]
        channels, filters = (self.shape(slot, *shapes) if slot == FILTER else shapes[1])[-2:]
        way, plan = (
            (depthwise, self.window)
            if self.per_channel
            else choose(self.window, slot, len(others[0]), channels, filters)
        )
        steps = (way.output, way.input_gradient, way.filter_gradient)
        return steps[slot](plan, *others)  # type: ignore[no-any-return]


def choose(window: Window, slot: int, images: int, channels: int, filters: int) -> tuple[Any, Any]:
    """The module that computes a slot, and the first argument of its functions."""
    taps = math.prod(window.taps)
    if taps == 1 or len(window) != 2:
        return patches, window
    rows, weights = images * math.prod(window.outputs), taps * channels * filters
    plain = rows * weights / (45 if filters > direct.NARROW else 30) + weights / 2
    cost, tiles = min(_tilings(window, images, channels, filters), key=itemgetter(0))
    if cost < plain * (1.4 if slot == FILTER else 1):  # that gradient pays for transposes
        return winograd, tiles
    # XLA is tens of times slower where the filter or the output is larger than the input.
    if any(max(slide.taps, slide.outputs) > slide.size for slide in window) or rows < 2 * filters:
        return patches, window
    is_strided = max(window.strides) > 1
    if slot == INPUT and (is_strided or window.outputs != window.sizes):
        return patches, window
    if slot == FILTER and is_strided and channels >= direct.NARROW:
        return patches, window
    is_wide_stem = channels <= direct.COLOURS and filters > direct.NARROW
    if slot == FILTER and is_wide_stem and (is_strided or channels > 1):
        return patches, window
    return direct, window


def _tilings(window: Window, images: int, channels: int, filters: int) -> list[tuple[float, Any]]:
    """The cost of each way to tile the window, and an infinite one in case there is none."""
    costs: list[tuple[float, Any]] = [(math.inf, None)]
    if max(window.strides) > 1 or min(channels, filters) < 8:
        return costs
    steps = [range(1, winograd.MOST_POINTS + 2 - slide.taps) for slide in window]
    for pair in itertools.product(*steps):
        tiles = tuple(map(winograd.Tiling, window, pair))
        points, count = winograd.counts(tiles)
        each = channels * filters / 32 + (0.15 + 0.07 * math.sqrt(points)) * (channels + filters)
        costs.append((points * (images * count * each + 1.2 * channels * filters), tiles))
    return costs
