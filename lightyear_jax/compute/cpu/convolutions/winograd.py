"""Winograd's minimal filtering (Lavin and Gray, 2016), for two axes with strides of 1.

Along an axis, m outputs of a filter of k taps are Aᵀ [(G w) ⊙ (B x)], which takes m + k − 1
multiplications instead of m k. Summed over channels, these are one matrix product for each of the
m + k − 1 points at which the method evaluates its polynomials.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from lightyear_jax.compute.cpu import chunks, products, windows
from lightyear_jax.compute.cpu.fusion import apart
from lightyear_jax.compute.cpu.windows import Slide, Table

MOST_POINTS = 9  # which round to 1e-5 of the largest result. Each more triples that.
Matrix = NDArray[np.floating]


class Tiling(NamedTuple):
    """An axis, cut into tiles of `step` outputs. A dilated filter's tiles interleave."""

    slide: Slide
    step: int

    @property
    def points(self) -> int:
        return self.step + self.slide.taps - 1

    @property
    def starts(self) -> Table:
        """Each tile's first output."""
        outputs = np.arange(self.slide.outputs, dtype=np.int32)
        return np.compress(outputs // self.slide.dilation % self.step == 0, outputs)

    def powers(self, terms: int) -> Matrix:
        """[points, terms]: evaluates a polynomial at each point. It is both G and A.

        The points are tan θ for angles around a half-circle, drawn a little towards ±1. That rounds
        ten times less than the usual small integers, which would save no work here.
        """
        even = np.pi * np.arange(self.points)[:, None] / self.points
        angles, degrees = even + 0.12 * np.sin(4 * even), np.arange(terms)
        return np.asarray(np.sin(angles) ** degrees * np.cos(angles) ** degrees[::-1])


class _Side(NamedTuple):
    """The inputs or the outputs of an axis's tiles."""

    tiling: Tiling
    is_input: bool

    @property
    def size(self) -> int:
        return self.tiling.slide.size if self.is_input else self.tiling.slide.outputs

    @property
    def matrix(self) -> Matrix:
        """[points, pixels of a tile]: B or A."""
        tiling = self.tiling
        if self.is_input:
            return np.linalg.inv(tiling.powers(tiling.points)).T
        return tiling.powers(tiling.step)

    @property
    def table(self) -> Table:
        """[tiles, pixels of a tile]."""
        slide, pixels = self.tiling.slide, np.arange(self.matrix.shape[1])
        places = (
            self.tiling.starts[:, None] + slide.dilation * pixels - self.is_input * slide.before
        )
        return windows.within(places, self.size)


Tiles = tuple[Tiling, ...]


def output(tiles: Tiles, x: Array, w: Array) -> Array:
    filters = _filter_at_points(tiles, w)

    def of_chunk(x: Array) -> Array:
        return _to_pixels(tiles, False, _to_points(tiles, True, x) @ filters)

    return chunks.mapped(of_chunk, _at_once(tiles, len(x), *w.shape[2:]), x)


def input_gradient(tiles: Tiles, g: Array, w: Array) -> Array:
    filters = _filter_at_points(tiles, w)

    def of_chunk(g: Array) -> Array:
        return _to_pixels(tiles, True, products.over_columns(_to_points(tiles, False, g), filters))

    return chunks.mapped(of_chunk, _at_once(tiles, len(g), *w.shape[2:]), g)


def filter_gradient(tiles: Tiles, g: Array, x: Array) -> Array:
    def of_chunk(g: Array, x: Array) -> Array:
        return products.over_rows(_to_points(tiles, True, x), _to_points(tiles, False, g))

    slopes = chunks.summed(of_chunk, _at_once(tiles, len(x), x.shape[-1], g.shape[-1]), g, x)
    w = jnp.matmul(_filter_matrix(tiles).T.astype(x.dtype), lax.collapse(slopes, 1))
    return w.reshape(*(tiling.slide.taps for tiling in tiles), *slopes.shape[1:])


def counts(tiles: Tiles) -> tuple[int, int]:
    """The points of a tile, and the tiles of an image."""
    return math.prod(t.points for t in tiles), math.prod(len(t.starts) for t in tiles)


def _at_once(tiles: Tiles, images: int, channels: int, filters: int) -> int:
    points, count = counts(tiles)
    scratch = points * count * (channels + filters)
    return chunks.images_at_once(images, scratch, points * channels * filters)


def _filter_matrix(tiles: Tiles) -> Matrix:
    """[points, taps], with the columns' point before the rows', as `_to_points` orders them."""
    rows, columns = (tiling.powers(tiling.slide.taps) for tiling in tiles)
    return np.vstack([np.kron(rows, point) for point in columns])


@apart(static=1)
def _filter_at_points(tiles: Tiles, w: Array) -> Array:
    matrix = _filter_matrix(tiles).astype(w.dtype)
    return jnp.matmul(matrix, w.reshape(matrix.shape[1], -1)).reshape(-1, *w.shape[2:])


def _to_points(tiles: Tiles, is_input: bool, x: Array) -> Array:
    """[images, height, width, channels] -> [points, images × tiles, channels]."""
    rows, columns = (_Side(tiling, is_input) for tiling in tiles)
    half = _spread(rows, lax.collapse(x, 2))
    spread = _spread(columns, half.reshape(-1, *x.shape[2:]))
    return spread.reshape(tiles[0].points * tiles[1].points, -1, x.shape[-1])


def _to_pixels(tiles: Tiles, is_input: bool, values: Array) -> Array:
    """The transpose of `_to_points`."""
    rows, columns = (_Side(tiling, is_input) for tiling in tiles)
    down, across = (len(tiling.starts) for tiling in tiles)
    channels = values.shape[-1]
    half = _collect(columns, values.reshape(tiles[1].points, -1, across, channels))
    whole = _collect(rows, half.reshape(tiles[0].points, -1, down, columns.size * channels))
    return whole.reshape(-1, rows.size, columns.size, channels)


@apart(static=1)
def _spread(side: _Side, x: Array) -> Array:
    """[n, size, columns] -> [points, n, tiles, columns]."""
    table = side.table
    shape = (side.tiling.points, len(x), len(table))
    first = side.size * lax.broadcasted_iota(np.int32, shape, 1)
    terms = [
        windows.rows(x, first + places.clip(0)[None, None])
        * np.outer(factors, places >= 0).astype(x.dtype)[:, None, :, None]
        for places, factors in zip(table.T, side.matrix.T, strict=True)
    ]
    return windows.total(terms)


@apart(static=1)
def _collect(side: _Side, x: Array) -> Array:
    """[points, n, tiles, columns] -> [n, size, columns]."""
    first = x.shape[2] * lax.broadcasted_iota(np.int32, (x.shape[1], side.size), 0)
    terms = []
    for readers in windows.inverse(side.table, side.size).T:
        tile, pixel = np.divmod(readers.clip(0), side.table.shape[1])
        factors = (side.matrix[:, pixel] * (readers >= 0)).astype(x.dtype)
        for point, factor in enumerate(factors):
            terms.append(windows.rows(x[point], first + tile[None]) * factor[None, :, None])
    return windows.total(terms)
