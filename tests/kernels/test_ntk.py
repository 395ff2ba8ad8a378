import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax import InputError
from lightyear_jax.kernels import empirical_ntk, ntk_paths, structured
from tests.helpers import assert_close
from tests.kernels.oracles import MODELS, images, jacobian, random_variables

X = images(7)


@functools.cache
def explicit(name, layers=("",)):
    """[classes, 7, 7]."""
    j = jacobian(MODELS[name], random_variables(MODELS[name]), X, layers)
    return np.einsum("mcp,ncp->cmn", j, j)


def ntk(name, *inputs, **options):
    model = MODELS[name]
    return jax.jit(partial(empirical_ntk, model, **options))(random_variables(model), *inputs)


@pytest.mark.parametrize("backend", ["structured", "jacrev"])
@pytest.mark.parametrize("name", MODELS)
def test_equals_explicit_jacobians(name, backend):
    assert_close(ntk(name, X, backend=backend), explicit(name).mean(0), 1e-4)


@pytest.mark.parametrize("name", ["mlp", "batch_norm", "attention"])
def test_neural_tangents_equals_explicit_jacobians(name):
    with jax.numpy_rank_promotion("allow"):
        found = ntk(name, X, backend="neural_tangents", memory=60_000)
    assert_close(found, explicit(name).mean(0), 1e-4)


@pytest.mark.parametrize("memory", [1, 15_000])
@pytest.mark.parametrize("backend", ["structured", "jacrev"])
@pytest.mark.parametrize("name", ["mlp", "batch_norm", "attention"])
def test_any_chunk_size(name, backend, memory):
    assert_close(ntk(name, X, backend=backend, memory=memory), explicit(name).mean(0), 1e-4)


@pytest.mark.parametrize("backend", ["structured", "jacrev", "neural_tangents"])
def test_per_class_of_two_sets_in_chosen_layers(backend):
    layers = ("Dense_1", "head")
    with jax.numpy_rank_promotion("allow"):
        found = ntk("mlp", X[:3], X[3:], backend=backend, layers=layers, per_class=True)
    assert found.shape == (3, 3, 4)
    assert_close(found, explicit("mlp", layers)[:, :3, 3:], 1e-4)


def test_a_kernel_large_enough_to_be_built_in_halves():
    x = images(515)
    assert_close(ntk("mlp", x), ntk("mlp", x, x, backend="jacrev"), 1e-5)


def test_a_convolutional_kernel_from_several_chunks_of_samples(monkeypatch):
    monkeypatch.setattr(structured, "SCRATCH", 1)
    assert_close(ntk("depthwise", X), explicit("depthwise").mean(0), 1e-4)


def test_under_vmap():
    model = MODELS["mlp"]
    stack = jax.tree.map(lambda *a: jnp.stack(a), *(random_variables(model, s) for s in (1, 0)))
    kernels = jax.jit(jax.vmap(lambda variables: empirical_ntk(model, variables, X)))(stack)
    assert_close(kernels[1], explicit("mlp").mean(0), 1e-4)


def test_paths_say_how_each_layer_is_handled():
    def paths(name):
        return ntk_paths(MODELS[name], random_variables(MODELS[name]), X)

    assert set(paths("mlp").values()) == {"factored", "output"}
    assert paths("batch_norm")["Conv_0/kernel"] == "contracted"
    assert paths("batch_norm")["BatchNorm_0/scale"] == "channelwise"
    for name in ("batch_norm", "attention", "convolutions", "depthwise"):
        assert "jacrev" not in paths(name).values()
    assert paths("shared")["twice/kernel"] == "jacrev"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backend": "jacref"}, "Did you mean jacrev"), ({"layers": "haed"}, "Did you mean head")],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        ntk("mlp", X, **options)
