"""Products with a network's Jacobian, which is never formed."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels.blocks import in_blocks
from lightyear_jax.kernels.network_function import Network, anatomy_of

Direction = dict[str, Array]
"""A vector among the chosen parameters, by their names."""


class Jacobian:
    """J = ∂f(x)/∂θ, as [N, C, parameters within `layers`], for a block of samples at a time."""

    def __init__(
        self,
        network: Network,
        params: Tree,
        x: Array,
        layers: Sequence[str] | str | None,
        budget: int,
    ) -> None:
        anatomy, names = anatomy_of(network, params, x, layers)
        leaves = trees.named_leaves(params)
        self.samples, self.classes = len(x), int(anatomy.program.result.size)
        self._chosen = {name: leaves[name] for name in names}
        self._blocks, self._real = in_blocks(x, budget // (1 + anatomy.program.activation_bytes()))

        def outputs(x: Array, chosen: Direction) -> Array:
            whole = trees.rebuilt(params, (leaves | chosen).values())
            return network(whole, x).reshape(len(x), -1)

        self._outputs = network.fast(outputs)

    def outputs(self) -> Array:
        """f(x), as [N, C]."""
        return self._by_block(lambda block: self._outputs(block, self._chosen))

    def times(self, direction: Direction) -> Array:
        """J d, as [N, C]."""
        return self._by_block(lambda block: self._linearised(block)(direction))

    def transposed_times(self, v: Array) -> Direction:
        """Jᵀ v, for [N, C] weights on the outputs."""

        def add_block(total: Direction, block: tuple[Array, Array]) -> tuple[Direction, None]:
            outputs, pull = jax.vjp(partial(self._outputs, block[0]), self._chosen)
            return trees.add(total, pull(block[1].astype(outputs.dtype))[0]), None

        weights = jnp.pad(v, ((0, self._real.size - self.samples), (0, 0)))
        blocks = (self._blocks, weights.reshape(*self._real.shape, -1))
        return dict(lax.scan(add_block, trees.zeros_like(self._chosen), blocks)[0])

    def sketched(self, key: Array, size: int) -> Array:
        """J R/√k, as [N, C, k]. R holds random signs, and only one column of it exists at once."""

        def signs(key: Array, leaf: Array) -> Array:
            return jax.random.rademacher(key, leaf.shape, leaf.dtype)

        def of_block(block: Array) -> Array:
            push, seeds = self._linearised(block), jax.random.split(key, size)
            columns = lax.map(lambda key: push(trees.map_random(signs, key, self._chosen)), seeds)
            return jnp.moveaxis(columns, 0, -1)

        return jnp.asarray(self._by_block(of_block) / size**0.5)

    def _linearised(self, block: Array) -> Callable[[Direction], Array]:
        return jax.linearize(partial(self._outputs, block), self._chosen)[1]

    def _by_block(self, fn: Callable[[Array], Array]) -> Array:
        return lax.collapse(lax.map(fn, self._blocks), 0, 2)[: self.samples]
