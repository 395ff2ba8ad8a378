"""Models that are hard on a structured kernel, and their explicit float64 Jacobians."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from lightyear_jax.models.zoo.small import MLP
from tests.helpers import NormalisedCNN


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        tokens = nn.Dense(4)(x.reshape(len(x), 6, -1))
        tokens += self.param("positions", nn.initializers.normal(), (1, 6, 4))
        tokens += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(tokens))
        return nn.Dense(3)(tokens.mean(1))


class SharedWeights(nn.Module):
    @nn.compact
    def __call__(self, x):
        twice = nn.Dense(5, name="twice")
        x = nn.Dense(5)(x.reshape(len(x), -1))
        return nn.Dense(3, use_bias=False, name="a_head")(nn.tanh(twice(nn.tanh(twice(x)))))


class OddConvolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (2, 3), strides=(2, 1), kernel_dilation=(1, 2), padding="VALID")(x)
        x = nn.Conv(4, (2, 2), feature_group_count=2)(nn.tanh(x))
        x = nn.ConvTranspose(2, (2, 2), strides=(2, 2))(nn.GroupNorm(2)(x))
        return 2 * nn.tanh(nn.Dense(3)(x.reshape(len(x), -1)))


class Depthwise(nn.Module):
    """With two filters a channel, a gain that is one number, and a norm over all three axes."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 2), strides=(1, 2), feature_group_count=2)(x)
        x = nn.tanh(nn.LayerNorm(feature_axes=(1, 2, 3), reduction_axes=(1, 2, 3))(x))
        x = nn.Conv(4, (3, 3), kernel_dilation=2, feature_group_count=4)(x)
        x = nn.tanh(self.param("gain", nn.initializers.ones, ()) * x)
        return nn.Dense(3)(nn.LayerNorm()(x).mean((1, 2)))


MODELS = {
    "mlp": MLP(3, (7, 5)),
    "batch_norm": NormalisedCNN(3),
    "attention": Attention(),
    "shared": SharedWeights(),
    "convolutions": OddConvolutions(),
    "depthwise": Depthwise(),
}


def images(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 6, 6, 2)).astype(np.float32)


def random_variables(model, seed=0):
    """No leaf is at its initial zero or one, where mistakes would hide."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        values = rng.normal(0, 0.4, leaf.shape).astype(np.float32)
        return 1 + np.abs(values) if path[-1] == "var" else values

    shapes = jax.eval_shape(model.init, jax.random.key(0), images(1))
    return traverse_util.path_aware_map(draw, shapes)


def jacobian(model, variables, x, layers=("",), output=lambda logits: logits):
    """[*outputs, parameters within `layers`], in float64."""
    with jax.enable_x64():
        variables, x = jax.tree.map(lambda a: jnp.asarray(a, jnp.float64), (variables, x))
        differentiate = jax.jacrev(lambda p: output(model.apply({**variables, "params": p}, x)))
        blocks = traverse_util.flatten_dict(jax.jit(differentiate)(variables["params"]), sep="/")
    shapes = traverse_util.flatten_dict(variables["params"], sep="/")
    chosen = [
        np.asarray(block).reshape(*block.shape[: block.ndim - shapes[name].ndim], -1)
        for name, block in blocks.items()
        if name.startswith(tuple(layers))
    ]
    return np.concatenate(chosen, axis=-1)


def alignment(kernel_a, kernel_b):
    centring = np.eye(len(kernel_a)) - 1 / len(kernel_a)
    a, b = (centring @ kernel @ centring for kernel in (kernel_a, kernel_b))
    return np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b)
