"""Mapping over clients, and over the devices that hold them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree

AXIS = "clients"
_ROWS = PartitionSpec(AXIS)
Visit = Callable[[Tree, Array, Tree], Tree]
"""(carry, the neighbour's slot, what the neighbour sent) -> carry."""


@dataclass(frozen=True)
class ClientAxis:
    """How the leading client axis is spread over devices, and walked on each.

    Attributes:
      mesh: the devices, along one axis called `clients`.
      chunk: how many clients a device vmaps at once. 1 is a plain loop, the fastest on a CPU.
    """

    mesh: Mesh
    chunk: int = 1

    @property
    def sharded(self) -> NamedSharding:
        return NamedSharding(self.mesh, _ROWS)

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def padded(self, clients: int) -> int:
        """The least length that holds `clients` and divides among the devices."""
        return clients + -clients % int(self.mesh.size)

    def map(self, fn: Callable[..., Tree], *stacks: Tree, shared: tuple[Tree, ...] = ()) -> Tree:
        """`fn(*rows, *shared)` for each client's rows of `stacks`. `shared` is replicated.

        Arrays belong in `shared`, not in a closure, where they would keep the outer mesh's type.
        """

        def on_device(stacks: Tree, shared: Tree) -> Tree:
            return self._map_shard(lambda *rows: fn(*rows, *shared), *stacks)

        length = len(jax.tree.leaves(stacks)[0])
        on_devices = self._on_devices(on_device, (_ROWS, PartitionSpec()))
        if self.padded(length) == length:
            return on_devices(stacks, shared)
        return trees.take(on_devices(self.pad(stacks), shared), slice(length))

    def pad(self, stack: Tree) -> Tree:
        """`stack`, with copies of its first row appended until it divides among the devices."""

        def longer(leaf: Array) -> Array:
            # Padding and selecting stay on each device. A gather would replicate the whole stack.
            extra = self.padded(len(leaf)) - len(leaf)
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jnp.concatenate([leaf, trees.repeat(leaf[0], extra)])
            grown = jnp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1))
            grown = lax.with_sharding_constraint(grown, self.sharded)
            return jnp.asarray(trees.where(jnp.arange(len(grown)) < len(leaf), grown, leaf[:1]))

        return jax.tree.map(longer, stack)

    def fold_neighbours(
        self,
        start: Callable[[Tree], Tree],
        visitor: Callable[[Tree], Visit],
        own: Tree,
        sent: Tree,
        neighbours: Array,
        active: Array,
        costly: bool = False,
    ) -> Tree:
        """Stream what each client's neighbours sent through a fold of that client's own.

        Shards of `sent` circulate by `ppermute`, so no device ever holds every model, and no
        array has the shape [clients, degree, parameters].

        Args:
          start: a client's row of `own` -> its first carry.
          visitor: a client's row of `own` -> the function that takes in one neighbour.
          own, sent: stacks of [clients, ...].
          neighbours: [clients, degree] rows of `sent`.
          active: [clients, degree], the slots to visit. The others cost nothing.
          costly: visits run a model, so they compile once, at the price of one more exchange.
        """
        devices = self.mesh.size
        ring = [(device, (device + 1) % devices) for device in range(devices)]

        def on_device(own: Tree, block: Tree, neighbours: Array, active: Array) -> Tree:
            size = len(neighbours)

            def visit_block(hop: Array | int, block: Tree, carries: Tree) -> Tree:
                def client(own: Tree, ids: Array, active: Array, carry: Tree) -> Tree:
                    here = active & (ids // size == (lax.axis_index(AXIS) - hop) % devices)
                    slots = jnp.argsort(~here)
                    visit = visitor(own)

                    def body(i: Array, carry: Tree) -> Tree:
                        return visit(carry, slots[i], trees.take(block, ids[slots[i]] % size))

                    first = start(own) if carry is None else carry
                    return lax.fori_loop(0, here.sum(), body, first)

                return self._map_shard(client, own, neighbours, active, carries)

            def next_block(hop: Array, held: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
                block = lax.ppermute(held[0], AXIS, ring)
                return block, visit_block(hop, block, held[1])

            if costly and devices > 1:
                carries = self._map_shard(start, own)
                return lax.fori_loop(1, devices + 1, next_block, (block, carries))[1]
            carries = visit_block(0, block, None)
            if devices == 1:
                return carries
            return lax.fori_loop(1, devices, next_block, (block, carries))[1]

        return self._on_devices(on_device)(own, sent, neighbours, active)

    def _on_devices(self, fn: Callable[..., Tree], specs: Any = _ROWS) -> Callable[..., Any]:
        return jax.shard_map(fn, mesh=self.mesh, in_specs=specs, out_specs=_ROWS, check_vma=False)

    def _map_shard(self, fn: Callable[..., Tree], *stacks: Tree) -> Tree:
        if self.chunk >= len(jax.tree.leaves(stacks)[0]) > 1:
            return jax.vmap(fn)(*stacks)
        batch = self.chunk if self.chunk > 1 else None
        return lax.map(lambda row: fn(*row), stacks, batch_size=batch)
