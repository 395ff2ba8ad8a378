"""Each function gives an NNX module and a plain function what it gives their linen twin."""

from collections import OrderedDict
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lightyear_jax import InputError, load
from lightyear_jax.kernels import agreement, empirical_ntk, evolve, linearize, ntk_paths
from lightyear_jax.kernels import ntk_vector_product as product
from tests.helpers import FIXTURES, assert_close, flat

RNG = np.random.default_rng(0)
X, Y = np.float32(RNG.normal(size=(6, 4))), np.arange(6) % 3
SHAPES = {"w1": (4, 5), "b1": (5,), "w2": (5, 3), "b2": (3,)}
A, B = ({k: np.float32(RNG.normal(size=shape)) for k, shape in SHAPES.items()} for _ in "ab")


def function(p, x):
    return jnp.tanh(x @ p["w1"] + p["b1"][None]) @ p["w2"] + p["b2"][None]


class Module(nnx.Module):
    def __init__(self, p):
        rngs = nnx.Rngs(0)
        self.first, self.head = nnx.Linear(4, 5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.first.kernel[...], self.first.bias[...] = p["w1"], p["b1"]
        self.head.kernel[...], self.head.bias[...] = p["w2"], p["b2"]

    def __call__(self, x):
        return self.head(self.dropout(jnp.tanh(self.first(x))))


def collections(p, first="layers_0", second="layers_2"):
    layers = {first: {"kernel": p["w1"], "bias": p["b1"]}}
    return {"params": layers | {second: {"kernel": p["w2"], "bias": p["b2"]}}}


def of_pairs(pairs, x):
    (w1, b1), (w2, b2), name = pairs
    assert name == "no array"
    return function({"w1": w1, "b1": b1, "w2": w2, "b2": b2}, x)


LINEN = nn.Sequential([nn.Dense(5), nn.tanh, nn.Dense(3)])
KINDS = {
    "nnx": (Module(B), Module),
    "nnx state": (Module(B), lambda p: nnx.state(Module(p), nnx.Param)),
    "nnx, with a run's variables": (Module(B), partial(collections, first="first", second="head")),
    "function": (function, OrderedDict),
    "pairs": (of_pairs, lambda p: [(p["w1"], p["b1"]), (p["w2"], p["b2"]), "no array"]),
}


def everything(model, of):
    a, b = of(A), of(B)

    @jax.jit
    def compute(x):
        evolved, info = evolve(model, a, x, Y, steps=[5, 50], loss="squared")
        return {
            "kernel": empirical_ntk(model, a, x),
            "agreement": agreement(model, a, b, x),
            "losses": info["losses"],
            "evolved": linearize(model, a)(evolved, x),
        }

    return compute(X)


@pytest.fixture(scope="module")
def of_linen():
    return everything(LINEN, collections)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_gives_the_same(kind, of_linen):
    for name, found in everything(*KINDS[kind]).items():
        assert_close(found, of_linen[name], 1e-4)


def test_an_nnx_module_needs_no_variables_and_is_left_as_it_was(of_linen):
    module = Module(A)
    before = flat(nnx.state(module, nnx.Param))
    assert ntk_paths(module, None, X)["first/kernel"] == "factored"
    evolved, info = jax.jit(partial(evolve, module, None, steps=[5, 50], loss="squared"))(X, Y)
    assert_close(info["losses"], of_linen["losses"], 1e-4)
    assert not module.dropout.deterministic
    np.testing.assert_array_equal(flat(nnx.state(module, nnx.Param)), before)
    evolved.eval()
    loss = ((evolved(X) - np.eye(3)[Y]) ** 2).sum() / 12
    assert loss == pytest.approx(float(info["losses"].min()), rel=1e-4)


def test_tokens_reach_the_model_as_integers():
    tokens, table = np.array([[0, 1, 1], [1, 2, 2], [3, 3, 3]]), jnp.ones((4, 2))

    def bag(table, tokens):
        return table[tokens].sum(1)

    def on_bag(fn, *arguments, **options):
        return jax.jit(partial(fn, bag))(table, tokens, *arguments, **options)

    overlaps = [[5, 2, 0], [2, 5, 0], [0, 0, 9]]  # of the tokens' counts
    assert_close(on_bag(empirical_ntk), np.array(overlaps), 1e-6)
    assert_close(on_bag(product, np.ones((3, 2)))[:, 0], np.array([7, 7, 9]), 1e-6)
    _, info = on_bag(evolve, np.array([0, 1, 0]), mask=np.array([1, 1, 0]))
    assert info["losses"][-1] < np.log(2) / 2


def test_a_function_of_one_number_a_sample_evolves():
    y = X @ np.arange(4.0, dtype=np.float32)
    fit = partial(evolve, lambda w, x: x @ w, loss="squared", steps=[10**5])
    w, _ = jax.jit(fit)(jnp.zeros(4), X, y)
    assert_close(w, np.arange(4.0), 2e-2)


def test_a_clients_kernel_is_one_call():
    result = load(FIXTURES / "format_1" / "lightyear")
    pixels = np.load(FIXTURES / "format_1" / "images.npz")["x_test"][:3]
    variables, x = result.client_model(1), result.standardised(pixels)
    assert_close(result.model.logits(variables, x), result.predict(pixels, 1), 1e-5)
    j = jax.jit(jax.jacrev(lambda p: result.model.logits({"params": p}, x)))(variables["params"])
    rows = np.concatenate([np.asarray(leaf).reshape(3, -1) for leaf in jax.tree.leaves(j)], axis=1)
    wanted = rows @ rows.T / len(result.classes)
    assert_close(jax.jit(partial(empirical_ntk, result.model))(variables, x), wanted, 1e-4)
    with pytest.warns(UserWarning, match="raw pixels"):
        ntk_paths(result.model, variables, np.uint8(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.Dense, {}, X), "Dense is no model"),
        (("mlp", {}, X), "str is no model"),
        ((LINEN, None, X), "have no params"),
        ((function, None, X), "hold no floats"),
        ((lambda p, x: (function(p, x), 1), A, X), "returns one array"),
        ((lambda p, x: function(p, x).sum(), A, X), "a row for each sample"),
        ((function, A, X[:0]), "at least one sample"),
        ((function, A, X, X[0]), r"x2 has shape \(4,\)"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=message):
        empirical_ntk(*arguments)
