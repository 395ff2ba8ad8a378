"""Jacobians as a neighbour receives them, after top-k and quantisation."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels.evolution import Tangent
from lightyear_jax.kernels.network_function import Network
from lightyear_jax.network.compression import Codebook


@dataclass(frozen=True)
class JacobianCodec:
    """Compresses each sender's [samples, classes, ...] Jacobian, a parameter tensor at a time.

    Compression breaks the structure that lets exact kernels skip the Jacobian. So it is formed
    here, but only a block at a time: one sender's, to find its codebooks, and then one class's.
    """

    top_k: float | None
    bits: int | None

    def codebook(self, tensor: Array, real: Array) -> Codebook:
        """For a sender's tensor, of which the rows `real` are sent."""
        keep = None
        if self.top_k is not None:
            keep = jnp.ceil(self.top_k * tensor[0].size * real.sum()).astype(int)
        return Codebook.of(jnp.where(trees.along_rows(real, tensor), tensor, 0), keep)

    def tangent(
        self, network: Network, params: Tree, x: Array, sender: Array, foreign: Array, most: int
    ) -> Tangent:
        """The tangent of the decoded Jacobians.

        Args:
          sender: [N], the member that each row came from, or -1 for padding.
          foreign: [members], false for the receiver itself, whose rows are never compressed.
          most: the most rows of any sender.
        """
        floats = trees.floats(params)
        leaves = jax.tree.leaves(floats)
        classes = jax.eval_shape(network, params, x).shape[1]

        def jacobians(x: Array, label: Array) -> list[Array]:
            def output(leaves: list[Array], sample: Array) -> Array:
                whole = trees.merge(trees.rebuilt(floats, leaves), params)
                return network(whole, sample[None])[0, label]

            per_sample = jax.vmap(jax.grad(network.fast(output)), (None, 0))
            return [leaf.reshape(len(x), -1) for leaf in per_sample(leaves, x)]

        def codebooks(member: Array) -> list[Codebook]:
            rows = jnp.argsort(sender != member)[:most]
            tensors = lax.map(lambda label: jacobians(x[rows], label), jnp.arange(classes))
            return [self.codebook(t.swapaxes(0, 1), sender[rows] == member) for t in tensors]

        books = trees.take(lax.map(codebooks, jnp.arange(len(foreign))), sender[:, None])

        def decoded(label: Array) -> list[Array]:
            return [
                jnp.where(foreign[sender, None], book.apply(block, self.bits), block)
                for book, block in zip(books, jacobians(x, label), strict=True)
            ]

        def add_class(label: Array, kernel: Array) -> Array:
            return sum((block @ block.T for block in decoded(label)), kernel)

        def pull_back(residuals: Array) -> Tree:
            def add_class(label: Array, totals: list[Array]) -> list[Array]:
                return list(trees.add(totals, [residuals[:, label] @ b for b in decoded(label)]))

            zeros = [jnp.zeros((len(residuals), leaf.size), leaf.dtype) for leaf in leaves]
            totals = zip(lax.fori_loop(0, classes, add_class, zeros), leaves, strict=True)
            return trees.rebuilt(floats, (total.reshape(-1, *leaf.shape) for total, leaf in totals))

        kernel = lax.fori_loop(0, classes, add_class, jnp.zeros((len(x), len(x)), leaves[0].dtype))
        return Tangent(kernel / classes, pull_back)
