"""Any `conv_general_dilated`, reduced to plain convolutions of one group."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lightyear_jax.compute.cpu.convolutions.choice import Convolution
from lightyear_jax.compute.cpu.windows import Slide, Window

_LEAST_GROUP_WIDTH = 16
_MOST_SPELLED_OUT = 4  # more groups run in a loop, which compiles once but copies them


def is_supported(eqn: Any) -> bool:
    """Whether a convolution has a replacement. Others are left to XLA."""
    arrays = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    is_plain = all(jnp.issubdtype(a.dtype, jnp.floating) and a.size and a.ndim > 2 for a in arrays)
    return is_plain and eqn.params["batch_group_count"] == 1


def replacement(eqn: Any, x: Array, w: Array) -> Array:
    """The result of a supported equation, for any number of images."""
    params, result = eqn.params, eqn.outvars[0].aval
    image, kernel, output = params["dimension_numbers"]
    output = (output[0], *output[2:], output[1])
    wide = jnp.promote_types(x.dtype, jnp.float32)  # a CPU has no faster narrow products
    x = lax.transpose(x, (image[0], *image[2:], image[1])).astype(wide)
    w = lax.transpose(w, (*kernel[2:], kernel[1], kernel[0])).astype(wide)
    axes = (
        x.shape[1:-1],
        [result.shape[axis] for axis in output[1:-1]],
        w.shape[:-2],
        params["window_strides"],
        params["rhs_dilation"],
        [before for before, _ in params["padding"]],
    )
    slides = [Slide(*map(int, axis)) for axis in zip(*axes, strict=True)]
    groups, gaps = params["feature_group_count"], params["lhs_dilation"]
    if max(gaps) == 1:
        y = _grouped(slides, groups, x, w)
    else:
        y = _transposed(slides, gaps, groups, x, w)
    return lax.transpose(y.astype(result.dtype), np.argsort(output).tolist())


def _transposed(
    slides: list[Slide], gaps: tuple[int, ...], groups: int, x: Array, w: Array
) -> Array:
    """With gaps between inputs, it is the input's gradient of a convolution of those strides."""
    opposite = [
        replace(slide.reversed(), size=slide.stride * (slide.outputs - 1) + 1, stride=gap)
        for slide, gap in zip(slides, gaps, strict=True)
    ]
    taps = w.shape[:-2]
    w = jnp.flip(w, range(len(taps))).reshape(*taps, w.shape[-2], groups, -1)
    w = w.swapaxes(-1, -3).reshape(*taps, -1, x.shape[-1])
    shape = (len(x), *Window(opposite).sizes, groups * w.shape[-2])
    _, pull = jax.vjp(lambda y: _grouped(opposite, groups, y, w), jnp.zeros(shape, x.dtype))
    return lax.slice(pull(x)[0], [0] * x.ndim, shape, (1, *Window(slides).strides, 1))


def _grouped(slides: list[Slide], groups: int, x: Array, w: Array) -> Array:
    trimmed, kept = zip(*(slide.trimmed() for slide in slides), strict=True)
    window, w = Window(trimmed), w[kept]
    *taps, width, filters = w.shape
    if groups == 1:
        return _dense(window, x, w)
    if width == 1:
        x = x if filters == groups else x.repeat(filters // groups, -1)
        return Convolution(window, per_channel=True)(x, w)
    # Narrow groups are joined, with zeros between them: products of 4 channels idle most of a core.
    joined = max(n for n in range(1, max(1, _LEAST_GROUP_WIDTH // width) + 1) if groups % n == 0)
    groups //= joined
    w = w.reshape(-1, 1, width, groups, joined, filters // groups // joined)
    w = jnp.where(jnp.eye(joined, dtype=bool)[None, :, None, None, :, None], w, 0)
    w = w.reshape(*taps, joined * width, groups, -1)
    x = x.reshape(*x.shape[:-1], groups, -1)
    if groups <= _MOST_SPELLED_OUT:
        parts = [_dense(window, x[..., group, :], w[..., group, :]) for group in range(groups)]
        return jnp.concatenate(parts, -1)
    y = jax.vmap(lambda x, w: _dense(window, x, w), (-2, -2), -2)(x, w)
    return lax.collapse(y, y.ndim - 2)


def _dense(window: Window, x: Array, w: Array) -> Array:
    """The fast ways are for two axes, so others are brought to two."""
    if len(window) == 1:
        return _dense(Window((Slide(1, 1), *window)), x[:, None], w[None])[:, 0]
    if len(window) == 2:
        return Convolution(window)(x, w)
    # The first axis's taps become channels, and its outputs more images.
    first, rest = window[0], Window(window[1:])
    widths = [(0, 0, 0)] * x.ndim
    widths[1] = (first.before, first.after, 0)
    x, span = lax.pad(x, np.zeros((), x.dtype), widths), first.stride * (first.outputs - 1) + 1
    starts = first.dilation * np.arange(first.taps)
    x = jnp.concatenate([x[:, at : at + span : first.stride] for at in starts], -1)
    w = jnp.moveaxis(w, 0, -3).reshape(*rest.taps, x.shape[-1], -1)
    y = _dense(rest, lax.collapse(x, 0, 2), w)
    return y.reshape(-1, first.outputs, *y.shape[1:])
