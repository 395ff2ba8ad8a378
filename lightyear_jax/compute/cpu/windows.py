"""Windows that slide over an image, and tables of the pixels that they read."""

import functools
import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from lightyear_jax.compute.cpu.fusion import apart

Table = NDArray[np.int32]
"""Flat positions. −1 stands for padding."""


@dataclass(frozen=True)
class Slide:
    """One axis: tap k of output p reads the input at stride · p + dilation · k − before."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def is_identity(self) -> bool:
        """Whether each output reads its own input alone."""
        return self == Slide(self.size, self.size)

    @property
    def after(self) -> int:
        """The padding at the far end. It is negative where the input is left unread."""
        span = self.stride * (self.outputs - 1) + self.dilation * (self.taps - 1) + 1
        return span - self.size - self.before

    @property
    def table(self) -> Table:
        """[outputs, taps] positions."""
        starts = self.stride * np.arange(self.outputs) - self.before
        return within(starts[:, None] + self.dilation * np.arange(self.taps), self.size)

    def reversed(self) -> "Slide":
        """At a stride of 1, the slide of the flipped filter from the outputs back to the input."""
        before = self.dilation * (self.taps - 1) - self.before
        return replace(self, size=self.outputs, outputs=self.size, before=before)

    def swapped(self) -> "Slide":
        """With outputs for taps, and taps for outputs."""
        return Slide(self.size, self.taps, self.outputs, self.dilation, self.stride, self.before)

    def trimmed(self) -> tuple["Slide", slice]:
        """Without the taps at either end that only meet padding; and the taps that stay."""
        live = np.flatnonzero((self.table >= 0).any(0)).tolist() or [0]
        kept = slice(live[0], live[-1] + 1)
        taps, before = kept.stop - kept.start, self.before - self.dilation * kept.start
        dilation, stride = self.dilation if taps > 1 else 1, self.stride if self.outputs > 1 else 1
        return replace(self, taps=taps, stride=stride, dilation=dilation, before=before), kept


class Window(tuple[Slide, ...]):
    """A slide for each spatial axis of [images, ..., channels] arrays."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(slide.size for slide in self)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(slide.outputs for slide in self)

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(slide.taps for slide in self)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(slide.stride for slide in self)

    @property
    def dilations(self) -> tuple[int, ...]:
        return tuple(slide.dilation for slide in self)

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple((slide.before, slide.after) for slide in self)

    @property
    def is_identity(self) -> bool:
        return all(slide.is_identity for slide in self)

    @functools.cached_property
    def table(self) -> Table:
        """[outputs, taps]: the input that each tap of each output reads."""
        table = np.zeros((1, 1), np.int32)
        for slide in self:
            outer, inner = table[:, None, :, None], slide.table[None, :, None, :]
            joined = np.where((outer < 0) | (inner < 0), -1, outer * slide.size + inner)
            table = joined.reshape(len(table) * slide.outputs, -1)
        return table

    @functools.cached_property
    def readers(self) -> Table:
        """[inputs, most readers]: the entries of `table`, counted flat, that read each input."""
        return inverse(self.table, math.prod(self.sizes))


def within(places: NDArray[np.integer], size: int) -> Table:
    return np.where((places >= 0) & (places < size), places, -1).astype(np.int32)


def inverse(table: Table, size: int) -> Table:
    """[size, most repeats]: the flat places in `table` that hold each position."""
    places = np.flatnonzero(table >= 0)
    places = places[np.argsort(table.flat[places], kind="stable")]
    positions = table.flat[places]
    ranks = np.arange(len(places)) - np.searchsorted(positions, positions)
    result = np.full((size, ranks.max(initial=0) + 1), -1, np.int32)
    result[positions, ranks] = places
    return result


def rows(x: Array, index: Array) -> Array:
    """[*index.shape, columns]: rows of `x`, counted flat. XLA fuses only a gather of this form."""
    numbers, columns = lax.GatherDimensionNumbers((1,), (0,), (0,)), x.shape[-1]
    picked = lax.gather(
        x.reshape(-1, columns),
        index.reshape(-1, 1),
        numbers,
        (1, columns),
        mode="promise_in_bounds",
    )
    return picked.reshape(*index.shape, columns)


def read(x: Array, table: Table, padding: float = 0) -> Array:
    """[images, *table.shape, channels]: the pixels of `x` at flat positions."""
    first = math.prod(x.shape[1:-1]) * lax.broadcasted_iota(np.int32, (len(x), *table.shape), 0)
    picked = rows(x, first + table.clip(0)[None])
    return picked if table.min() >= 0 else jnp.where((table >= 0)[None, ..., None], picked, padding)


@apart(static=1)
def overlaid(window: Window, patches: Array) -> Array:
    """[images, outputs × taps, channels] -> each pixel's sum over the patches that hold it."""
    return total([read(patches, column) for column in window.readers.T])


def total(terms: list[Array]) -> Array:
    return functools.reduce(lax.add, terms)
