from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax.kernels import agreement
from tests.kernels.oracles import MODELS, alignment, images, jacobian, random_variables

X = images(9)
MLP = MODELS["mlp"]
A, B = (random_variables(MLP, seed) for seed in (0, 1))
of_mlp = jax.jit(partial(agreement, MLP))


def explicit(model, a, b, x, layers, output=lambda logits: logits):
    jacobians = (jacobian(model, variables, x, layers, output) for variables in (a, b))
    rows = (j.reshape(-1, j.shape[-2] * j.shape[-1]) for j in jacobians)
    return pytest.approx(alignment(*(j @ j.T for j in rows)), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("mlp", "head"),
        ("batch_norm", "Dense_0"),
        ("attention", "Dense_1"),
        ("shared", "a_head"),
        ("convolutions", "Dense_0"),
    ],
)
def test_equals_the_alignment_of_final_layer_jacobians(name, head):
    model = MODELS[name]
    a, b = random_variables(model, 0), random_variables(model, 1)
    assert jax.jit(partial(agreement, model))(a, b, X) == explicit(model, a, b, X, [head])


@pytest.mark.parametrize(
    ("options", "layer", "output"),
    [
        ({"score": "softmax"}, "head", jax.nn.softmax),
        ({"score": "full"}, "", jnp.asarray),
        ({"layer": "Dense_1"}, "Dense_1", jnp.asarray),
    ],
)
def test_other_scores_and_a_named_layer(options, layer, output):
    found = jax.jit(partial(agreement, MLP, **options))(A, B, X)
    assert found == explicit(MLP, A, B, X, [layer], output)


@pytest.mark.parametrize("window", [1, 3])
def test_rows_are_pixels_for_segmentation(window):
    model = nn.Sequential([nn.Conv(4, (3, 3)), nn.tanh, nn.Conv(2, (window, window))])
    a, b, x = random_variables(model, 0), random_variables(model, 1), X[:3, :4, :4]
    assert jax.jit(partial(agreement, model))(a, b, x) == explicit(model, a, b, x, ["layers_2"])


def test_padding_may_hold_anything():
    padded = np.concatenate([np.full_like(X[:2], np.nan), X])
    assert of_mlp(A, B, padded, mask=np.arange(11) > 1) == pytest.approx(
        float(of_mlp(A, B, X)), abs=1e-5
    )


def test_is_symmetric_and_one_for_the_same_model():
    assert of_mlp(A, A, X) == pytest.approx(1, abs=1e-5)
    assert of_mlp(A, B, X) == pytest.approx(float(of_mlp(B, A, X)), abs=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0])
def test_is_nan_for_a_broken_model_or_a_zero_kernel(value):
    assert np.isnan(of_mlp(A, jax.tree.map(lambda leaf: np.full_like(leaf, value), B), X))


def test_is_nan_where_only_the_head_is_broken():
    head = jax.tree.map(lambda leaf: leaf * np.nan, B["params"]["head"])
    assert np.isnan(of_mlp(A, {"params": {**B["params"], "head": head}}, X))


def test_under_vmap():
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), A, B)
    found = jax.jit(jax.vmap(of_mlp, (None, 0, None)))(A, stack, X)
    np.testing.assert_allclose(found, [1, of_mlp(A, B, X)], atol=1e-5)
