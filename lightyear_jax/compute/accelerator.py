"""Rewriting any model's traced program for an accelerator, where clients run under `vmap`.

`vmap` of a filter's gradient gives a grouped convolution that XLA cannot tell from a forward one.
cuDNN then slides a whole feature map as its window. The gradient of the `vmap` is the same numbers,
in the form that cuDNN has kernels for. So convolutions wait until all `vmap`s have passed, and are
transposed last.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lightyear_jax.compute import jaxprs
from lightyear_jax.compute.cpu.windows import Slide
from lightyear_jax.compute.multilinear import Form
from lightyear_jax.core.trees import Tree

_PRODUCTS = {lax.conv_general_dilated_p, lax.dot_general_p}


def for_accelerator(fn: Callable[..., Tree], in_bfloat16: bool = False) -> Callable[..., Tree]:
    """`fn`, made to suit one. Differentiate the result, not `fn`.

    With `in_bfloat16`, products that were traced at JAX's precision of that name take that type.
    Only a TPU would heed the name alone.
    """
    entered = _PRODUCTS if in_bfloat16 else {lax.conv_general_dilated_p}

    def handle(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        if jaxprs.contains(eqn, entered):
            eqn = jaxprs.with_inner_handler(eqn, lambda _: handle)
        if eqn.primitive not in entered or not _has_floats(eqn):
            return jaxprs.bind(eqn, operands)
        result = eqn.outvars[0].aval.dtype
        is_narrow = in_bfloat16 and eqn.params["precision"] == (lax.Precision.DEFAULT,) * 2
        operands = [jnp.asarray(one, jnp.bfloat16 if is_narrow else result) for one in operands]
        eqn = eqn.replace(params=eqn.params | {"preferred_element_type": None})
        if eqn.primitive is lax.dot_general_p:
            return [jaxprs.bind(eqn, operands)[0].astype(result)]
        return [_convolved(eqn, *operands).astype(result)]

    return lambda *args: jaxprs.trace(fn, *args).run(handle, *args)


@dataclass(frozen=True)
class StockConvolution(Form):
    """XLA's own convolution, with the output, the input and the filter as its slots.

    Attributes:
      shapes: of those three.
      has_small_maps: the output is no larger than the filter along some axis. XLA would then take
        the filter's gradient for a forward convolution in any form, so it becomes a product.
      mapped: for each `vmap` from the innermost, the leading axis of the input and of the filter,
        or None for one that it does not map.
    """

    params: tuple[tuple[str, Any], ...]
    shapes: tuple[tuple[int, ...], ...]
    has_small_maps: bool
    mapped: tuple[tuple[int | None, ...], ...] = ()

    def shape(self, slot: int, *others: tuple[int, ...]) -> tuple[int, ...]:
        return self.shapes[slot]

    def compute(self, slot: int, *others: Array) -> Array:
        by = _by_patches if slot == 2 and self.has_small_maps else lax.conv_general_dilated_p.bind
        forward: Callable[..., Any] = partial(by, **dict(self.params))
        for axes in self.mapped:
            forward = jax.vmap(forward, axes)
        if slot == 0:
            return jnp.asarray(forward(*others))
        output, known = others
        linear = (lambda x: forward(x, known)) if slot == 1 else partial(forward, known)
        return jnp.asarray(
            jax.linear_transpose(linear, jnp.zeros(self.shapes[slot], known.dtype))(output)[0]
        )

    def batched(
        self, slot: int, size: int, others: Sequence[Array], are_mapped: Sequence[bool]
    ) -> Array:
        flags = [*are_mapped[:slot], True, *are_mapped[slot:]]
        if not flags[0]:
            others, flags[0] = (
                [jnp.broadcast_to(others[0], (size, *others[0].shape)), others[1]],
                True,
            )
        shapes = tuple(
            (size,) * flag + shape for flag, shape in zip(flags, self.shapes, strict=True)
        )
        axes = tuple(0 if flag else None for flag in flags[1:])
        return replace(self, shapes=shapes, mapped=(*self.mapped, axes))(*others, slot=slot)


def _has_floats(eqn: Any) -> bool:
    arrays = (var.aval for var in (*eqn.invars, *eqn.outvars))
    return all(array.size and jnp.issubdtype(array.dtype, jnp.floating) for array in arrays)


def _convolved(eqn: Any, x: Array, w: Array) -> Array:
    """Taps that only meet padding are left out, as most of a deep layer's do on small images."""
    params, result = dict(eqn.params), eqn.outvars[0].aval.shape
    padding = list(params["padding"])
    for n, axes in enumerate(zip(*(spec[2:] for spec in params["dimension_numbers"]), strict=True)):
        sizes = (x.shape[axes[0]], result[axes[2]], w.shape[axes[1]])
        steps = (params["window_strides"][n], params["rhs_dilation"][n])
        slide = Slide(*sizes, *steps, padding[n][0])
        _, kept = slide.trimmed()
        if params["lhs_dilation"][n] == 1:
            w = lax.slice_in_dim(w, kept.start, kept.stop, axis=axes[1])
            cut = (kept.start, slide.taps - kept.stop)
            padding[n] = tuple(
                int(a - slide.dilation * b) for a, b in zip(padding[n], cut, strict=True)
            )
    params["padding"] = tuple(padding)
    _, filter_axes, result_axes = (spec[2:] for spec in params["dimension_numbers"])
    is_small = any(result[a] <= w.shape[b] for a, b in zip(result_axes, filter_axes, strict=True))
    is_small &= params["batch_group_count"] == 1
    return StockConvolution(tuple(params.items()), (result, x.shape, w.shape), is_small)(x, w)


def _by_patches(x: Array, w: Array, **params: Any) -> Array:
    """The same convolution, as one product of each group's filters with its windows."""
    _, filter_axes, result_axes = params["dimension_numbers"]
    groups, w = params["feature_group_count"], w.transpose(filter_axes)
    # Left to fuse the windows into the product, XLA's GPU compiler can fail to tile it.
    windows = lax.optimization_barrier(patches(x, params, w.shape[2:]))
    windows = windows.reshape(*windows.shape[:-1], -1, groups, w.shape[1])
    w = w.T.reshape(-1, w.shape[1], groups, len(w) // groups)
    result = jnp.einsum("n...tgi,tigo->ngo...", windows, w, precision=params["precision"])
    return lax.collapse(result, 1, 3).transpose(np.argsort(result_axes).tolist())


def patches(x: Array, params: Mapping[str, Any], taps: Sequence[int]) -> Array:
    """The window under each output of a convolution with these `params` and `taps`.

    It is [images, *outputs, window × channels], and the window's last axis varies slowest.
    """
    axes = params["dimension_numbers"].lhs_spec
    x = x.transpose(axes[0], *axes[2:], axes[1])
    padding = zip(params["padding"], params["lhs_dilation"], strict=True)
    widths = [(0, 0, 0), *((*ends, gap - 1) for ends, gap in padding), (0, 0, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), widths)
    slides = zip(taps, params["window_strides"], params["rhs_dilation"], strict=True)
    for axis, (size, stride, gap) in enumerate(slides, 1):
        span = x.shape[axis] - gap * (size - 1)
        starts = range(0, size * gap, gap)
        x = jnp.concatenate([lax.slice_in_dim(x, at, at + span, stride, axis) for at in starts], -1)
    return x
