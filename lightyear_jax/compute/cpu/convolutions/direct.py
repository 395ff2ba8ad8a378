"""XLA's own convolution, for two spatial axes and one group.

It is fast only for NHWC images and HWIO filters, so both gradients are put in that form.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute.cpu.fusion import apart
from lightyear_jax.compute.cpu.windows import Slide, Window

NARROW = 16
"""With no more channels and filters than this, XLA falls back to a slower library."""
COLOURS = 4
"""The most channels that an image has."""
_LAYOUT = ("NHWC", "HWIO", "NHWC")


def output(window: Window, x: Array, w: Array) -> Array:
    rows, columns = window
    if columns.dilation > 1:
        return _convolved(window, x, w)
    shape = (len(x), *window.outputs, w.shape[-1])
    columns, w = _widened(columns, w)
    if (channels := x.shape[-1]) <= COLOURS:
        # XLA's innermost loop is over channels, unless there is one. So colours become columns.
        size, taps, stride, before = (
            channels * n for n in (columns.size, columns.taps, columns.stride, columns.before)
        )
        columns = Slide(size, columns.outputs, taps, stride, 1, before)
        x, w = x.reshape(len(x), -1, size, 1), w.reshape(len(w), taps, 1, -1)
    return _convolved(Window((rows, columns)), x, w).reshape(shape)


def _widened(columns: Slide, w: Array) -> tuple[Slide, Array]:
    """Few filters become more, which each give one of several outputs in a row."""
    count = NARROW // w.shape[-1] + 1
    count = next((n for n in range(count, 2 * count) if columns.outputs % n == 0), 1)
    extra = columns.stride * (count - 1)
    if count == 1 or columns.taps + extra > columns.size:
        return columns, w
    shifts = range(0, extra + 1, columns.stride)
    w = jnp.concatenate([jnp.pad(w, [(0, 0), (n, extra - n), (0, 0), (0, 0)]) for n in shifts], -1)
    outputs, stride = columns.outputs // count, columns.stride * count
    return replace(columns, outputs=outputs, taps=columns.taps + extra, stride=stride), w


def input_gradient(window: Window, g: Array, w: Array) -> Array:
    """For strides of 1: the cotangent, convolved with the flipped filter."""
    return output(Window(slide.reversed() for slide in window), g, _flipped(w))


def filter_gradient(window: Window, g: Array, x: Array) -> Array:
    """The cotangent slides over the input as a filter, with the images for channels."""
    swapped = Window(slide.swapped() for slide in window)
    x, g = x.transpose(3, 1, 2, 0), g.transpose(1, 2, 0, 3)
    return _convolved(swapped, x, g).transpose(1, 2, 0, 3)


@apart(static=1)
def _convolved(window: Window, x: Array, w: Array) -> Array:
    return lax.conv_general_dilated(
        x, w, window.strides, window.padding, None, window.dilations, _LAYOUT
    )


@apart()
def _flipped(w: Array) -> Array:
    return jnp.flip(w, (0, 1)).swapaxes(2, 3)
