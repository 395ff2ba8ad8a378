"""The accelerator's convolutions against XLA's own, and the form that their gradients take."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightyear_jax.compute.accelerator import for_accelerator
from tests.compute.oracles import assert_all_close, normal, with_gradients
from tests.compute.test_convolutions import convolution, layers
from tests.compute.test_rewrite import W, X

CLIENTS = 3


def stacked(array, axis):
    return array if axis is None else np.stack([array + n for n in range(CLIENTS)], axis)


@pytest.mark.parametrize(
    ("rank", "gaps", "examples"), [(1, 2, 6), (2, 1, 16), (2, 2, 6), (3, 1, 4)]
)
def test_any_layer_with_its_gradients_under_vmap(rank, gaps, examples):
    @settings(max_examples=examples)
    @given(layers(rank, gaps), st.sampled_from([(0, 0), (None, 0), (0, None), (1, 2)]))
    def check(layer, axes):
        fn, *operands = layer
        found, wanted = (
            jax.vmap(lambda *rows, f=f: with_gradients(f, *rows), axes)(
                *map(stacked, operands, axes)
            )
            for f in (for_accelerator(fn), fn)
        )
        assert_all_close(found, wanted, 1e-4)

    check()


@pytest.mark.parametrize("side", [1, 2, 7])
def test_channels_first_and_second_derivatives(side):
    fn = convolution(dimension_numbers=("NCHW", "OIHW", "NCHW"), feature_group_count=2)
    x, w = normal(CLIENTS, 2, 4, side, 5), normal(6, 2, 3, 3)

    def curvature(f):
        def of_client(x):
            return jax.jvp(jax.grad(lambda w: jnp.tanh(f(x, w)).sum()), (w,), (w,))

        return jax.jit(jax.vmap(of_client))(x)

    assert_all_close(curvature(for_accelerator(fn)), curvature(fn), 1e-4)


def scanned(fn):
    return lambda x, w: jax.lax.scan(lambda x, w: (fn(x, w), None), x, jnp.stack([w, -w]))[0]


def lowered_convolutions(fn, x, w):
    """Of the clients' filter gradients: each one's groups of batches, and of features."""
    gradients = jax.jit(jax.vmap(jax.grad(lambda w, x: (fn(x, w) ** 2).sum())))
    text = (
        gradients.trace(stacked(w, 0), stacked(x, 0)).lower(lowering_platforms=("cuda",)).as_text()
    )
    counts = re.findall(r"batch_group_count = (\d+) : i64, feature_group_count = (\d+)", text)
    return {tuple(map(int, pair)) for pair in counts}


@pytest.mark.parametrize("nest", [lambda fn: fn, jax.jit, jax.checkpoint, scanned])
def test_filter_gradients_take_the_form_that_cudnn_knows(nest):
    fn, w = nest(convolution()), normal(3, 3, 8, 8)
    assert (CLIENTS, 1) not in lowered_convolutions(fn, X, w)
    assert (CLIENTS, 1) in lowered_convolutions(for_accelerator(fn), X, w)


def test_on_small_maps_a_filters_gradient_is_a_product():
    found = lowered_convolutions(for_accelerator(convolution()), X[:, :3], normal(3, 3, 8, 8))
    assert found == {(1, CLIENTS)}


def test_taps_that_only_meet_padding_cost_nothing():
    def taps(fn):
        compiled = jax.jit(fn).lower(normal(8, 1, 1, 16), normal(3, 3, 16, 16))
        return re.findall(r"convolution.*tensor<(\d)x(\d)x16x16", compiled.as_text())

    assert taps(for_accelerator(convolution())) == [("1", "1")]


def test_bfloat16_takes_only_the_products_that_allow_it():
    def block(x, w):
        with jax.default_matmul_precision("bfloat16"):
            y = convolution(feature_group_count=2)(x, w).sum((1, 2))
            return jnp.matmul(y @ y.T, y, precision="highest")

    fn = for_accelerator(block, in_bfloat16=True)
    text = jax.jit(jax.grad(lambda w: fn(X, w).sum())).lower(W).as_text()
    products = [line for line in text.splitlines() if re.search("convolution|dot_general", line)]
    assert {("HIGHEST" in line, "bf16" in line) for line in products} == {
        (True, False),
        (False, True),
    }
    assert_all_close(with_gradients(fn, X, W), with_gradients(block, X, W), 3e-2)
