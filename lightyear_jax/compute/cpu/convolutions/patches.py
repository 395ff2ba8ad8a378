"""A convolution as one matrix product of its patches, [positions, taps × channels]."""

import math

from jax import Array

from lightyear_jax.compute.cpu import chunks, products, windows
from lightyear_jax.compute.cpu.fusion import apart
from lightyear_jax.compute.cpu.windows import Window


def output(window: Window, x: Array, w: Array) -> Array:
    def of_chunk(x: Array) -> Array:
        return (_patches(window, x) @ _rows(w)).reshape(len(x), *window.outputs, -1)

    return chunks.mapped(of_chunk, _at_once(window, len(x), *w.shape[-2:]), x)


def input_gradient(window: Window, g: Array, w: Array) -> Array:
    def of_chunk(g: Array) -> Array:
        slopes = products.over_columns(_rows(g), _rows(w)).reshape(len(g), -1, w.shape[-2])
        pixels = slopes if window.is_identity else windows.overlaid(window, slopes)
        return pixels.reshape(len(g), *window.sizes, -1)

    return chunks.mapped(of_chunk, _at_once(window, len(g), *w.shape[-2:]), g)


def filter_gradient(window: Window, g: Array, x: Array) -> Array:
    def of_chunk(g: Array, x: Array) -> Array:
        return products.over_rows(_patches(window, x), _rows(g))

    slopes = chunks.summed(of_chunk, _at_once(window, len(x), x.shape[-1], g.shape[-1]), g, x)
    return slopes.reshape(*window.taps, x.shape[-1], -1)


def _at_once(window: Window, images: int, channels: int, filters: int) -> int:
    if window.is_identity:
        return images
    patch = math.prod(window.taps) * channels
    return chunks.images_at_once(images, math.prod(window.outputs) * patch, patch * filters)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _patches(window: Window, x: Array) -> Array:
    if window.is_identity:
        return _rows(x)
    # Fused with the gather, this reshape would keep it from being vectorised.
    return _gathered(window, x).reshape(len(x) * len(window.table), -1)


@apart(static=1)
def _gathered(window: Window, x: Array) -> Array:
    return windows.read(x, window.table)
