"""Every way to convolve gives the values and both gradients of `lax.conv_general_dilated`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from lightyear_jax.compute.cpu import chunks
from lightyear_jax.compute.cpu.convolutions import choice, direct, patches, winograd
from lightyear_jax.compute.cpu.rewrite import for_cpu
from lightyear_jax.compute.cpu.windows import Slide, Window
from tests.compute.oracles import assert_all_close, assert_rewritten_alike, normal, with_gradients


def convolution(rank=2, strides=None, padding="SAME", **options):
    spatial = "DHW"[-rank:]
    layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    return partial(
        lax.conv_general_dilated,
        window_strides=strides or (1,) * rank,
        padding=padding,
        **{"dimension_numbers": layout, **options},
    )


@st.composite
def layers(draw, rank, gaps=1):
    def each_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    groups = draw(st.sampled_from([1, 1, 2, 6]))
    width, filters = (draw(st.sampled_from([1, 3, 8, 20])) for _ in range(2))
    fn = convolution(
        rank,
        strides=each_axis(1, draw(st.integers(1, 3))),
        padding=list(zip(each_axis(-1, 4), each_axis(-1, 4), strict=True)),
        lhs_dilation=each_axis(1, gaps),
        rhs_dilation=each_axis(1, 2),
        feature_group_count=groups,
    )
    x = normal(draw(st.integers(1, 4)), *each_axis(2, 24 // rank), groups * width)
    w = normal(*each_axis(1, 3 if rank == 3 else 5), width, groups * filters)
    assume(jax.eval_shape(fn, x, w).size)
    return fn, x, w


@pytest.mark.parametrize(
    ("rank", "gaps", "examples"),
    [(1, 1, 10), (2, 1, 40), (3, 1, 10), (1, 3, 6), (2, 3, 14), (3, 2, 4)],
)
def test_any_shape_stride_padding_dilation_and_grouping(rank, gaps, examples):
    @settings(max_examples=examples)
    @given(layers(rank, gaps))
    def check(layer):
        assert_rewritten_alike(*layer)

    check()


def slots(way, plan, x, w, g):
    return way.output(plan, x, w), way.input_gradient(plan, g, w), way.filter_gradient(plan, g, x)


def assert_way_agrees(way, plan, window, images=4, channels=5):
    x, w = normal(images, *window.sizes, channels), normal(*window.taps, channels, 7)
    fn = convolution(2, window.strides, window.padding, rhs_dilation=window.dilations)
    g = normal(images, *window.outputs, 7, seed=1)
    assert_all_close(jax.jit(partial(slots, way, plan))(x, w, g), with_gradients(fn, x, w), 1e-4)


@pytest.mark.parametrize("taps", range(1, 8))
def test_every_winograd_tiling(taps):
    """The most points on both axes round the worst."""
    window = Window((Slide(13, 12, taps, before=taps // 2), Slide(9, 11, taps, 1, 2, taps)))
    most = winograd.MOST_POINTS + 1 - taps
    for steps in [(most, most), *((step, most - step) for step in range(1, most // 2 + 1))]:
        assert_way_agrees(winograd, tuple(map(winograd.Tiling, window, steps)), window)


@pytest.mark.parametrize("channels", [1, 3, 20])
def test_the_direct_way(channels):
    window = Window((Slide(9, 9, 3, 1, 2, 2), Slide(8, 7, 4, before=1)))
    assert_way_agrees(direct, window, window, channels=channels)


def test_chunks_of_images_change_nothing(monkeypatch):
    monkeypatch.setattr(chunks, "images_at_once", lambda *_: 2)
    window = Window((Slide(6, 6, 3, before=1),) * 2)
    assert_way_agrees(patches, window, window, images=6)
    assert_way_agrees(winograd, (winograd.Tiling(window[0], 4),) * 2, window, images=6)


@pytest.mark.parametrize(
    ("side", "taps", "stride", "channels", "filters", "way"),
    [
        (14, 5, 1, 32, 64, winograd),
        (64, 3, 1, 64, 64, winograd),
        (96, 7, 2, 3, 64, direct),
        (2, 3, 2, 256, 512, patches),
        (24, 1, 1, 64, 256, patches),
    ],
)
def test_the_choice_and_the_error_for_real_layers(side, taps, stride, channels, filters, way):
    window = Window((Slide(side, side // stride, taps, stride, 1, taps // 2),) * 2)
    assert choice.choose(window, choice.OUTPUT, 4, channels, filters)[0] is way
    x, w = np.abs(normal(4, side, side, channels)), normal(taps, taps, channels, filters)
    assert_rewritten_alike(convolution(2, window.strides, window.padding), x, w)


def test_taps_that_only_meet_padding_are_never_multiplied():
    def flops(taps):
        x, w = normal(4, 1, 1, 32), normal(taps, taps, 32, 32)
        return jax.jit(for_cpu(convolution())).lower(x, w).compile().cost_analysis()["flops"]

    assert flops(5) == flops(1)


@pytest.mark.parametrize("groups", [1, 4, 16])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float64, 1e-12), (jnp.bfloat16, 2e-2), (np.float16, 4e-3)]
)
def test_other_float_types(dtype, tolerance, groups):
    x, w = normal(8, 8, 8, 16, dtype=dtype), normal(3, 3, 16 // groups, 32, dtype=dtype)
    with jax.enable_x64(dtype is np.float64):
        assert_rewritten_alike(convolution(feature_group_count=groups), x, w, tolerance=tolerance)


@pytest.mark.parametrize("layout", [("NCHW", "OIHW", "NCHW"), ("HNCW", "WOIH", "CWHN")])
def test_other_layouts(layout):
    fn = convolution(strides=(1, 2), dimension_numbers=layout)
    assert_rewritten_alike(fn, normal(5, 4, 4, 7), normal(2, 4, 4, 3))


def test_integers_and_batch_groups_are_left_to_xla():
    x, w = normal(4, 5, 5, 2), normal(3, 3, 2, 4)
    for fn, arguments in [
        (convolution(), [np.int32(1000 * a) for a in (x, w)]),
        (convolution(batch_group_count=2), (x, w)),
    ]:
        np.testing.assert_array_equal(for_cpu(fn)(*arguments), fn(*arguments))


@pytest.mark.parametrize("groups", [1, 2, 16])
def test_a_broken_image_leaves_the_others_alone(groups):
    fn = jax.jit(for_cpu(convolution(feature_group_count=groups)))
    x, w = normal(8, 8, 8, 16), normal(3, 3, 16 // groups, 16)
    broken = x.copy()
    broken[0] = np.nan
    assert np.isnan(fn(broken, w)[0]).all()
    np.testing.assert_array_equal(fn(broken, w)[1:], fn(x, w)[1:])
