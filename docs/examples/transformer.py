"""A small causal transformer (Radford et al., 2018), as a model of your own."""

import flax.linen as nn
import jax.numpy as jnp


class Transformer(nn.Module):
    """[batch, length] tokens -> [batch, length, vocab_size] logits of each next token."""

    vocab_size: int
    width: int = 48
    depth: int = 2
    heads: int = 4

    @nn.compact
    def __call__(self, tokens):
        length = tokens.shape[1]
        x = nn.Embed(self.vocab_size, self.width, name="tokens")(tokens)
        x += nn.Embed(length, self.width, name="places")(jnp.arange(length)[None])
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.depth):
            x += nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocab_size, name="head")(nn.LayerNorm()(x))
