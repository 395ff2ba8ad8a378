"""Jacobians as a neighbour receives them, after top-k and quantisation."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute.coding import Codebook
from lightyear_jax.compute.cpu.fusion import apart
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels.evolution import Tangent
from lightyear_jax.kernels.network_function import Network


@dataclass(frozen=True)
class JacobianCodec:
    """Compresses each sender's [samples, classes, ...] Jacobian, a parameter tensor at a time.

    Compression breaks the structure that lets exact kernels skip the Jacobian. So it is formed
    here, but only a block at a time: one sender's, to find its codebooks, and then one class's.
    """

    top_k: float | None
    bits: int | None

    def codebook(self, tensor: Array, real: Array, on_cpu: bool = False) -> Codebook:
        """For a sender's tensor, of which the rows `real` are sent."""
        keep = None
        if self.top_k is not None:
            keep = jnp.ceil(self.top_k * tensor[0].size * real.sum()).astype(int)
        return Codebook.of((_stored_sent if on_cpu else _sent)(tensor, real), keep)

    def tangent(
        self, network: Network, params: Tree, x: Array, sender: Array, foreign: Array, most: int
    ) -> Tangent:
        """The tangent of the decoded Jacobians. `Evolution.evolve` explains the senders."""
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
            of_classes = jax.vmap(jacobians, (None, 0), out_axes=1)
            tensors = of_classes(x[rows], jnp.arange(classes))
            return [self.codebook(one, sender[rows] == member, network.on_cpu) for one in tensors]

        def if_sent(member: Array) -> list[Codebook]:
            unused = trees.zeros_like(jax.eval_shape(codebooks, member))
            is_sent = foreign[member] & (sender == member).any()
            return list(lax.cond(is_sent, codebooks, lambda _: unused, member))

        books = trees.take(lax.map(if_sent, jnp.arange(len(foreign))), sender[:, None])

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


def _sent(tensor: Array, real: Array) -> Array:
    return jnp.where(trees.along_rows(real, tensor), tensor, 0)


_stored_sent = apart()(_sent)  # or each of the threshold's passes would form the tensor again
