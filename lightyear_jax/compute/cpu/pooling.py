"""Pooling, whose gradient XLA computes one number at a time."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lightyear_jax.compute.cpu import windows
from lightyear_jax.compute.cpu.fusion import apart
from lightyear_jax.compute.cpu.windows import Slide, Window
from lightyear_jax.compute.multilinear import Form

_MOST_TAPS = 32  # each is spelled out


def is_supported(eqn: Any) -> bool:
    """Whether a `reduce_window_max` or `_sum` has a replacement. Others are left to XLA."""
    x, result, slides = eqn.invars[0].aval, eqn.outvars[0].aval, Window(_slides(eqn))
    is_plain = jnp.issubdtype(x.dtype, jnp.floating) and set(eqn.params["base_dilation"]) == {1}
    is_small = math.prod(slides.taps) <= _MOST_TAPS and not slides.is_identity
    return bool(is_plain and is_small and x.size and result.size)


def keeps_apart(eqn: Any, axis: int) -> bool:
    return _slides(eqn)[axis].is_identity


def replacement(eqn: Any, x: Array) -> Array:
    """The result of a supported equation. If it keeps images apart, `x` may have fewer."""
    slides = _slides(eqn)
    first, *_, last = 2 * [axis for axis, slide in enumerate(slides) if not slide.is_identity]
    window, before, after = Window(slides[first : last + 1]), x.shape[:first], x.shape[last + 1 :]
    x = x.reshape(math.prod(before), math.prod(window.sizes), -1)
    y = _largest(window, x) if eqn.primitive is lax.reduce_window_max_p else _Sum(window)(x)
    return y.reshape(*before, *window.outputs, *after)


def is_maximum_of_pixels(pool: Any) -> bool:
    """Whether each result is one of the pixels, and never the padding."""
    reads_pixels = all((slide.table >= 0).any(1).all() for slide in _slides(pool))
    return pool.primitive is lax.reduce_window_max_p and reads_pixels


def commutes_with(pool: Any, earlier: Any) -> bool:
    """Whether `pool` takes maxima, and `earlier` is a ReLU or adds a bias to its first operand."""
    slides, shapes = _slides(pool), [var.aval.shape for var in earlier.invars]
    if not is_maximum_of_pixels(pool):
        return False
    if earlier.primitive is lax.add_p and shapes[0] == pool.invars[0].aval.shape:
        return all(n == 1 or slide.is_identity for slide, n in zip(slides, shapes[1], strict=False))
    return earlier.primitive.name == "custom_jvp_call" and _is_relu(earlier)


def _is_relu(eqn: Any) -> bool:
    """`jax.nn.relu` is known by its function's file, since a user's may share its name."""
    source = eqn.params["call_jaxpr"].jaxpr.debug_info
    relu = jax.make_jaxpr(jax.nn.relu)(0.0).eqns[0].params["call_jaxpr"].jaxpr.debug_info
    return bool(source.func_src_info == relu.func_src_info)


def _slides(eqn: Any) -> list[Slide]:
    axes = (
        eqn.invars[0].aval.shape,
        eqn.outvars[0].aval.shape,
        eqn.params["window_dimensions"],
        eqn.params["window_strides"],
        eqn.params["window_dilation"],
        [before for before, _ in eqn.params["padding"]],
    )
    return [Slide(*map(int, axis)) for axis in zip(*axes, strict=True)]


@dataclass(frozen=True)
class _Sum(Form):
    """Slots of [images, pixels, channels]: each window's sum, and the input."""

    window: Window
    per_image: ClassVar[tuple[bool, ...]] = (True, True)

    def shape(self, slot: int, *others: tuple[int, ...]) -> tuple[int, ...]:
        images, _, channels = others[0]
        return images, math.prod(self.window.sizes if slot else self.window.outputs), channels

    def compute(self, slot: int, *others: Array) -> Array:
        return (_to_inputs if slot else _to_outputs)(self.window, *others)


@dataclass(frozen=True)
class _Pick(_Sum):
    """The sum of only one tap of each window, whose number is in a third slot.

    It is a float, since beside an integer XLA picks from 16 or 32 channels six times as slowly.
    """

    per_image: ClassVar[tuple[bool, ...]] = (True, True, True)


@apart(static=1)
def _to_outputs(window: Window, x: Array, chosen: Array | None = None) -> Array:
    taps = [windows.read(x, column) for column in window.table.T]
    if chosen is not None:
        taps = [jnp.where(chosen == k, tap, 0) for k, tap in enumerate(taps)]
    return windows.total(taps)


@apart(static=1)
def _to_inputs(window: Window, g: Array, chosen: Array | None = None) -> Array:
    terms = []
    for outputs, taps in zip(*np.divmod(window.readers.T, math.prod(window.taps)), strict=True):
        term = windows.read(g, outputs)
        if chosen is not None:
            wanted = taps.astype(g.dtype)[None, :, None]
            term = jnp.where(windows.read(chosen, outputs.clip(0)) == wanted, term, 0)
        terms.append(term)
    return windows.total(terms)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _largest(window: Window, x: Array) -> Array:
    return _maximum(window, x)


@_largest.defjvp
def _largest_jvp(
    window: Window, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    y = _largest(window, *primals)
    chosen = _first_largest(window, *lax.stop_gradient((*primals, y)))
    return y, _Pick(window)(*tangents, chosen)


@apart(static=1)
def _maximum(window: Window, x: Array) -> Array:
    return functools.reduce(lax.max, [windows.read(x, c, -np.inf) for c in window.table.T])


@apart(static=1)
def _first_largest(window: Window, x: Array, largest: Array) -> Array:
    chosen = jnp.zeros_like(largest)
    for tap, column in reversed(list(enumerate(window.table.T))):
        chosen = jnp.where(windows.read(x, column, -np.inf) == largest, tap, chosen)
    return chosen
