"""Pooling, dense layers and norms; and the rewriting under nesting and transformations."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from lightyear_jax.compute.cpu import chunks
from lightyear_jax.compute.cpu.rewrite import for_cpu
from lightyear_jax.models import catalogue
from lightyear_jax.models.zoo.vit import ViT
from tests.compute.oracles import assert_all_close, assert_rewritten_alike, normal, with_gradients
from tests.helpers import assert_close, flat
from tests.kernels.oracles import MODELS, images, random_variables


@settings(max_examples=25)
@given(st.sampled_from([nn.max_pool, nn.avg_pool]), st.integers(1, 3), st.data())
def test_any_pooling_even_in_ties(pool, rank, data):
    def each_axis(low, high):
        return tuple(data.draw(st.integers(low, high)) for _ in range(rank))

    window = each_axis(2, 3)
    padding = tuple(zip(each_axis(0, 1), each_axis(0, 1), strict=True))
    fn = partial(pool, window_shape=window, strides=each_axis(1, 3), padding=padding)
    x = normal(2, *each_axis(1, 7), 3).round()
    assume(jax.eval_shape(fn, x).size)
    assert_rewritten_alike(fn, x, tolerance=1e-6)


def test_pooling_with_channels_first():
    def fn(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")

    assert_rewritten_alike(fn, normal(2, 3, 7, 6), tolerance=1e-6)


@pytest.mark.parametrize(
    ("x", "w", "axes"),
    [((300, 9), (9, 4), 1), ((3, 100, 2, 3), (2, 3, 2, 5), 2), ((5, 600), (600, 500), 1)],
)
def test_large_dense_layers(x, w, axes):
    assert_rewritten_alike(partial(jnp.tensordot, axes=axes), normal(*x), normal(*w))


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm(False), nn.BatchNorm(True), nn.GroupNorm(2), nn.LayerNorm()], ids=type
)
def test_norms(norm):
    x = 3 + normal(4, 5, 5, 6)
    variables = jax.tree.map(lambda a: a + normal(*a.shape) / 4, norm.init(jax.random.key(0), x))

    def fn(params, x):
        return norm.apply({**variables, "params": params}, x, mutable=True)[0]

    arguments = variables["params"], x
    assert_all_close(with_gradients(for_cpu(fn), *arguments), with_gradients(fn, *arguments), 1e-4)


def block(x, w):
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 2)
    return nn.max_pool(jnp.tanh(y / 8), (2, 2), padding="SAME")


NESTINGS = {
    "jit": jax.jit(block),
    "remat": jax.checkpoint(block),
    "scan": lambda x, w: lax.scan(lambda x, w: (block(x, w), None), x, jnp.stack([w, -w]))[0],
    "cond": lambda x, w: lax.cond(x.sum() > 0, block, lambda x, w: block(x, -w), x, w),
    "all": lambda x, w: lax.fori_loop(0, 2, lambda _, x: jax.jit(jax.checkpoint(block))(x, w), x),
}
X, W = normal(3, 6, 6, 8), normal(3, 3, 4, 8)


def is_stock(fn, *arguments):
    text = str(jax.make_jaxpr(fn)(*arguments))
    return any(name in text for name in ("conv_general_dilated", "select_and_scatter", "Stock"))


@pytest.mark.parametrize("name", NESTINGS)
def test_nested_programs_are_rewritten_too(name):
    fn = NESTINGS[name]
    assert is_stock(partial(with_gradients, fn), X, W)
    assert not is_stock(partial(with_gradients, for_cpu(fn)), X, W)
    assert_rewritten_alike(fn, X, W)


def test_a_while_loop_is_rewritten():
    def fn(x, w):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, block(c[1], w)), (0, x))[1]

    assert not is_stock(for_cpu(fn), X, W)
    assert_all_close(for_cpu(fn)(X, W), fn(X, W), 1e-4)


def energy(fn):
    return lambda x, w: (fn(x, w) ** 2).sum()


TRANSFORMATIONS = {
    "forward mode": lambda fn: jax.jvp(fn, (X, W), (X[::-1], W[::-1])),
    "images": lambda fn: jax.vmap(fn, (1, None))(jnp.stack([X, -X], 1), W),
    "filters": lambda fn: jax.vmap(fn, (None, 0))(X, jnp.stack([W, -W])),
    "gradient of a map": lambda fn: jax.grad(energy(jax.vmap(fn, (None, 0))), (0, 1))(X, W[None]),
    "each image's gradient": lambda fn: jax.vmap(jax.grad(energy(fn), 1), (0, None))(X[:, None], W),
    "jacobian": lambda fn: jax.jacrev(lambda x, w: fn(x, w)[:, 1, 1, 0], (0, 1))(X, W),
    "hessian product": lambda fn: jax.jvp(jax.grad(energy(fn), (0, 1)), (X, W), (X[::-1], -W)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    transform = TRANSFORMATIONS[name]
    found, wanted = (jax.jit(partial(transform, fn))() for fn in (for_cpu(block), block))
    assert_all_close(found, wanted, 1e-4)


@pytest.mark.parametrize("name", ["convolutions", "batch_norm"])
def test_whole_models(name):
    assert_rewritten_alike(MODELS[name].apply, random_variables(MODELS[name]), images(3))


class Lifted(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.jit(nn.Conv)(4, (3, 3))(x)
        x = nn.remat(nn.Conv)(4, (3, 3), feature_group_count=4)(x)
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


def in_nnx(num_classes, rngs):
    return nnx.Sequential(nnx.Conv(2, num_classes, (3, 3), rngs=rngs), lambda x: x.mean((1, 2)))


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("source", [Lifted, in_nnx])
def test_users_models_are_rewritten_on_the_cpu_path_alone(source, on_cpu):
    model = catalogue.create(source, {}, 3, (6, 6, 2), on_cpu=on_cpu)
    assert is_stock(model.logits, model.shapes, images(2)) is not on_cpu
    assert is_stock(model.train, model.shapes, images(2), jax.random.key(0)) is not on_cpu


def stem(between, pool=nn.max_pool, reuse=False):
    def fn(x, w, bias):
        layout = ("NHWC", "HWIO", "NHWC")
        y = between(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout), bias)
        pooled = pool(y, (3, 3), (2, 2), "SAME")
        return pooled + y[:, ::2, ::2] if reuse else pooled

    return fn


@jax.custom_jvp
def relu(x):
    """A namesake that does not keep the order."""
    return jnp.abs(x)


relu.defjvps(lambda tangent, _, x: jnp.sign(x) * tangent)
STEMS = {
    "bias": stem(lambda y, bias: y + bias[:, :1, :1]),
    "bias and relu": stem(lambda y, bias: nn.relu(y + bias[:, :1, :1])),
    "a bias for each pixel": stem(lambda y, bias: y + bias),
    "another relu": stem(lambda y, bias: relu(y + bias[:, :1, :1])),
    "mean": stem(lambda y, bias: nn.relu(y + bias[:, :1, :1]), nn.avg_pool),
    "read twice": stem(lambda y, bias: nn.relu(y + bias[:, :1, :1]), reuse=True),
}


@pytest.mark.parametrize("name", STEMS)
def test_pooling_moves_only_past_what_commutes_with_it(name, monkeypatch):
    monkeypatch.setattr(chunks, "images_at_once", lambda *_: 2)
    fn, arguments = STEMS[name], (normal(4, 6, 6, 3), normal(3, 3, 3, 5), normal(1, 6, 6, 5))
    assert_rewritten_alike(fn, *arguments)
    assert_all_close(jax.jit(for_cpu(fn))(*arguments), fn(*arguments), 1e-5)
    each = jax.vmap(for_cpu(fn), (0, None, None))
    assert_all_close(
        jax.jit(each)(arguments[0][:, None], *arguments[1:])[:, 0], fn(*arguments), 1e-5
    )


@pytest.mark.parametrize("train", [False, True])
def test_only_the_class_token_passes_the_last_block(train):
    model, x = ViT(3, patch=1, width=32, depth=1, heads=2, dropout=0.2), images(2)
    variables = random_variables(model)

    def fn(variables, x):
        return model.apply(variables, x, train, rngs=jax.random.key(0))

    found, wanted = (flat(with_gradients(f, variables, x)) for f in (for_cpu(fn), fn))
    assert_close(found, wanted, 1e-5)
    wide = "f32[2,37,128] = dot_general"
    assert wide in str(jax.make_jaxpr(fn)(variables, x))
    assert wide not in str(jax.make_jaxpr(for_cpu(fn))(variables, x))


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: y[:, 1:3],
        lambda y: y[:, 1] + y[:, 2],
        lambda y: y[:, 1] + y.sum(1),
        lambda y: (y - y.mean(1, keepdims=True))[:, :2],
        lambda y: jax.nn.softmax(y, 2).transpose(2, 0, 1)[..., 3],
        lambda y: (y @ y.mT)[:, :1],
        lambda y: (y @ y.mT)[1:],
        lambda y: (y + y.mT)[:, :2],
        lambda y: y.cumsum(1)[:, 2],
        lambda y: y[:, ::2],
        lambda y: y[:, 1:][:, 1:],
    ],
)
def test_slices_move_only_where_rows_do_not_mix(fn):
    def sliced(x, w):
        return fn(jnp.tanh(x @ w))

    arguments = normal(3, 4, 5), normal(5, 4)
    found, wanted = (with_gradients(f, *arguments) for f in (for_cpu(sliced), sliced))
    assert_all_close(found, wanted, 1e-5)


@pytest.mark.parametrize("pool", [nn.max_pool, nn.avg_pool])
@pytest.mark.parametrize("shape", [(1, 1, 1, 5), (3, 1, 1, 5), (1, 6, 1, 1)])
def test_a_normalised_stem_with_scales_of_either_sign(pool, shape):
    def fn(x, w, mean, scale):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return pool(nn.relu((y - mean) * scale + 0.5), (3, 3), (2, 2), "SAME")

    assert (normal(*shape) < 0).any()
    assert_rewritten_alike(fn, X[..., :3], normal(3, 3, 3, 5), normal(*shape) / 2, normal(*shape))


def test_a_chain_of_concatenations():
    def grown(x, w):
        for _ in range(3):
            x = jnp.concatenate([x, jnp.tanh(x[..., -4:] @ w)], -1)
        return x

    arguments = X, W[0, 0] / 4
    assert_rewritten_alike(grown, *arguments)
    found, wanted = (jax.jvp(fn, arguments, arguments) for fn in (for_cpu(grown), grown))
    assert_all_close(found, wanted, 1e-5)
