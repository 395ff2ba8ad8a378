"""A filter for each channel, as multiply-adds of shifted pixels."""

import math

import numpy as np
from jax import Array

from lightyear_jax.compute.cpu import windows
from lightyear_jax.compute.cpu.fusion import apart
from lightyear_jax.compute.cpu.windows import Window
from lightyear_jax.compute.rows import even_chunk

_LONGEST_RUN = 12


@apart(static=1)
def output(window: Window, x: Array, w: Array) -> Array:
    taps = w.reshape(-1, 1, 1, w.shape[-1])
    y = windows.total(
        [windows.read(x, column) * taps[k] for k, column in enumerate(window.table.T)]
    )
    return y.reshape(len(x), *window.outputs, -1)


@apart(static=1)
def input_gradient(window: Window, g: Array, w: Array) -> Array:
    outputs, taps = np.divmod(window.readers.T, math.prod(window.taps))
    w = w.reshape(1, -1, w.shape[-1])
    terms = [windows.read(g, p) * windows.read(w, k) for p, k in zip(outputs, taps, strict=True)]
    return windows.total(terms).reshape(len(g), *window.sizes, -1)


def filter_gradient(window: Window, g: Array, x: Array) -> Array:
    return _partial_sums(window, g, x).sum((0, 1)).reshape(*window.taps, 1, -1)


@apart(static=1)
def _partial_sums(window: Window, g: Array, x: Array) -> Array:
    """[images, runs, taps, channels]: the gradient from each run of a few outputs.

    XLA vectorises a sum that is spelled out, but stores all the products for one that is not.
    """
    outputs = len(window.table)
    length = even_chunk(outputs, _LONGEST_RUN)
    inputs = np.pad(window.table, [(0, -outputs % length), (0, 0)], constant_values=-1)
    places = np.indices(inputs.shape, np.int32)[0].clip(max=outputs - 1)
    terms = [
        windows.read(x, inputs[first::length]) * windows.read(g, places[first::length])
        for first in range(length)
    ]
    return windows.total(terms)
