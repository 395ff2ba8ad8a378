"""The vision transformer (Dosovitskiy et al., 2021). The defaults are ViT-B/16."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core.errors import InputError
from lightyear_jax.core.options import option
from lightyear_jax.models.zoo.blocks import MAX_DEPTH


def _gelu(x: Array) -> Array:
    """x Φ(x). JAX's own goes through erfc, which takes several times as long as erf."""
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


class Encoder(nn.Module):
    """Learned positions, pre-norm transformer blocks and a last norm: [batch, tokens, width]."""

    depth: int
    heads: int
    dropout: float
    epsilon: float
    layer_scale: float | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        width = x.shape[-1]
        if width % self.heads:
            raise InputError(f"model.width = {width} must divide by model.heads = {self.heads}.")
        drop = nn.Dropout(self.dropout, deterministic=not train)

        def scaled(y: Array, name: str) -> Array:
            if self.layer_scale is None:
                return y
            return y * self.param(name, nn.initializers.constant(self.layer_scale), (1, 1, width))

        x = drop(x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:])))
        for i in range(self.depth):
            y = nn.LayerNorm(self.epsilon, name=f"before_{i}")(x)
            y = nn.MultiHeadDotProductAttention(self.heads, name=f"attention_{i}")(y)
            x += drop(scaled(y, f"scale1_{i}"))
            y = nn.LayerNorm(self.epsilon, name=f"after_{i}")(x)
            y = drop(_gelu(nn.Dense(4 * width, name=f"expand_{i}")(y)))
            x += drop(scaled(nn.Dense(width, name=f"contract_{i}")(y), f"scale2_{i}"))
        return nn.LayerNorm(self.epsilon, name="norm")(x)  # type: ignore[no-any-return]


class ViT(nn.Module):
    """A transformer over image patches, read out from a class token."""

    num_classes: int
    patch: int = option(16, "side of a patch, in pixels", ge=1)
    width: int = option(768, "width of a token", ge=1)
    depth: int = option(12, "transformer blocks", ge=1, le=MAX_DEPTH)
    heads: int = option(12, "attention heads", ge=1)
    dropout: float = option(0.0, "dropout rate", ge=0, lt=1)
    epsilon: float | None = option(None, "added to a layer norm's variance; unset: 1e-12", gt=0)
    layer_scale: float | None = option(None, "first value of a learned scale on each branch", gt=0)

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x = nn.Conv(self.width, (self.patch, self.patch), self.patch, name="patches")(x)
        token = self.param("token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([token.repeat(len(x), 0), x.reshape(len(x), -1, self.width)], axis=1)
        options = (self.depth, self.heads, self.dropout, self.epsilon or 1e-12, self.layer_scale)
        x = Encoder(*options, name="encoder")(x, train)
        return nn.Dense(self.num_classes, name="head")(x[:, 0])
