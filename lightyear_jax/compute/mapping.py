"""Mapping over clients, and over the devices that hold them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lightyear_jax.compute.groups import Profile
from lightyear_jax.core import keys, trees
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
      lockstep: whether to avoid loops whose length is data, as an accelerator wants.
      gathers: whether each device takes a copy of all that peers sent, in place of a ring.
      differentiable: whether no loop may end at a client's own size, even where that is faster.
    """

    mesh: Mesh
    chunk: int = 1
    lockstep: bool = False
    gathers: bool = False
    differentiable: bool = False

    @property
    def sharded(self) -> NamedSharding:
        return NamedSharding(self.mesh, _ROWS)

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def blocks(self) -> int:
        """In how many parts a device meets what peers sent."""
        return 1 if self.gathers else int(self.mesh.size)

    def on_all(self, small: Array) -> Array:
        """Computed by every device. Gathering its shards would make them wait for each other."""
        return jnp.asarray(lax.with_sharding_constraint(small, self.replicated))

    def padded(self, clients: int) -> int:
        """The least length that holds `clients` and divides among the devices."""
        return clients + -clients % int(self.mesh.size)

    def map(
        self,
        fn: Callable[..., Tree],
        *stacks: Tree,
        shared: tuple[Tree, ...] = (),
        blocks: tuple[Tree, ...] = (),
    ) -> Tree:
        """`fn(*rows, *blocks, *shared)` for each client's rows of `stacks`.

        `shared` is replicated. Of the padded stacks in `blocks`, `fn` sees its device's shard.
        Arrays belong in these, not in a closure, where they would keep the outer mesh's type.
        """

        def on_device(stacks: Tree, common: Tree) -> Tree:
            return self._map_shard(lambda *rows: fn(*rows, *common), *stacks)

        return self._map_devices(on_device, stacks, blocks, shared)

    def map_groups(
        self,
        fn: Callable[..., Tree],
        profile: Profile,
        sizes: Array,
        *stacks: Tree,
        shared: tuple[Tree, ...],
        blocks: tuple[Tree, ...],
    ) -> Tree:
        """As `map`, for clients of unequal `sizes`. `fn` first gets the capacity of their group."""
        is_cohort = len(sizes) < profile.population

        def on_device(stacks: Tree, common: Tree) -> Tree:
            def of_client(*rows: Tree) -> Tree:
                return fn(*rows, *common)

            return profile.map(of_client, stacks[0], stacks[1:], self.chunk, is_cohort)

        real = jnp.arange(self.padded(len(sizes))) < profile.population
        padded = jnp.pad(sizes, (0, len(real) - len(sizes))) * real
        results = self._map_devices(on_device, (padded, *self._divisible(stacks)), blocks, shared)
        return trees.take(results, slice(len(sizes)))

    def map_fetching(
        self, fetch: Callable[..., Tree], fn: Callable[..., Tree], block: Tree, *stacks: Tree
    ) -> Tree:
        """`fn(fetch(block, *rows), *rows)` for each client, where `fetch` may use the ring."""

        def on_device(stacks: Tree, common: Tree) -> Tree:
            def of_batch(rows: Tree) -> Tree:
                return self._map_shard(fn, jax.vmap(partial(fetch, *common))(*rows), *rows)

            if self.chunk > 1 or self.mesh.size == 1:
                return self._map_shard(lambda *rows: fn(fetch(*common, *rows), *rows), *stacks)
            # Devices wait for each other at every fetch, so one fetch serves several clients.
            batch = max(n for n in range(1, 33) if trees.length(stacks) % n == 0)
            batches = jax.tree.map(lambda leaf: leaf.reshape(-1, batch, *leaf.shape[1:]), stacks)
            return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), lax.map(of_batch, batches))

        return self._map_devices(on_device, stacks, (block,), ())

    def pad(self, stack: Tree) -> Tree:
        """`stack`, with copies of its first row appended until it divides among the devices."""

        def longer(leaf: Array) -> Array:
            # Padding and selecting stay on each device. A gather would replicate the whole stack.
            extra = self.padded(len(leaf)) - len(leaf)
            if keys.is_key(leaf):
                return jnp.concatenate([leaf, trees.repeat(leaf[0], extra)])
            grown = jnp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1))
            grown = lax.with_sharding_constraint(grown, self.sharded)
            return jnp.asarray(trees.where(jnp.arange(len(grown)) < len(leaf), grown, leaf[:1]))

        return jax.tree.map(longer, stack)

    def put(self, stack: Tree, rows: Array | slice, new: Tree) -> Tree:
        """A padded `stack` with `new` in its `rows`. A slice stands for all the real ones."""
        if isinstance(rows, slice):
            return self.pad(new)
        return trees.put(stack, rows, new)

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

        Unless the axis `gathers`, shards of `sent` circulate by `ppermute`, so no device ever holds
        every model. No array has the shape [clients, degree, parameters].

        Args:
          start: a client's row of `own` -> its first carry.
          visitor: a client's row of `own` -> the function that takes in one neighbour.
          own, sent: stacks of [clients, ...].
          neighbours: [clients, degree] rows of `sent`.
          active: [clients, degree], the slots to visit. The others cost nothing.
          costly: visits run a model, so they compile once, at the price of one more exchange.
        """
        blocks = self.blocks

        def on_device(own: Tree, block: Tree, neighbours: Array, active: Array) -> Tree:
            size = trees.length(block)

            def visit_block(hop: Array | int, block: Tree, carries: Tree) -> Tree:
                def client(own: Tree, ids: Array, active: Array, carry: Tree) -> Tree:
                    here = active & (ids // size == (lax.axis_index(AXIS) - hop) % blocks)
                    slots = jnp.argsort(~here)
                    visit = visitor(own)

                    def body(i: Array, carry: Tree) -> Tree:
                        return visit(carry, slots[i], trees.take(block, ids[slots[i]] % size))

                    first = start(own) if carry is None else carry
                    return lax.fori_loop(0, here.sum(), body, first)

                if carries is None or self.chunk > 1:
                    return self._map_shard(client, own, neighbours, active, carries)
                return _in_place(client, own, neighbours, active, carries)

            def next_block(hop: Array, held: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
                block = self._passed_on(held[0])
                return block, visit_block(hop, block, held[1])

            if costly and blocks > 1:
                carries = self._map_shard(start, own)
                return lax.fori_loop(1, blocks + 1, next_block, (block, carries))[1]
            carries = visit_block(0, block, None)
            if blocks == 1:
                return carries
            return lax.fori_loop(1, blocks, next_block, (block, carries))[1]

        specs = (_ROWS, PartitionSpec() if self.gathers else _ROWS, _ROWS, _ROWS)
        return self._on_devices(on_device, specs)(own, sent, neighbours, active)

    def fold_blocks(
        self, take_in: Callable[..., Tree], total: Tree, sent: Tree, *stacks: Tree
    ) -> Tree:
        """On each device, `total = take_in(total, block, first, *its stacks)` for every block.

        A block is one device's shard of `sent`, and `first` is the id of its first client.
        """

        def on_device(total: Tree, block: Tree, stacks: Tree) -> Tree:
            def visit(hop: Array | int, block: Tree, total: Tree) -> tuple[Tree, Tree]:
                owner = (lax.axis_index(AXIS) - hop) % self.mesh.size
                return block, take_in(total, block, owner * trees.length(block), *stacks)

            held = visit(0, block, total)
            if self.mesh.size == 1:
                return held[1]
            return lax.fori_loop(
                1, self.mesh.size, lambda hop, h: visit(hop, self._passed_on(h[0]), h[1]), held
            )[1]

        return self._on_devices(on_device)(total, sent, stacks)

    def fetch(self, read: Callable[..., Tree], block: Tree, ids: Array, *more: Array) -> Tree:
        """Within `map`: `read(stack, ids, *more)`, where each device has a `block` of the stack.

        The request goes around the ring, and each device fills in its own clients' answers.
        """
        if self.mesh.size == 1:
            return read(block, ids, *more)

        def visit(_: Array, request: Tree) -> Tree:
            ids, more, found = request
            owner, rows = jnp.divmod(ids, trees.length(block))
            found = trees.where(owner == lax.axis_index(AXIS), read(block, rows, *more), found)
            return self._passed_on((ids, more, found))

        nothing = trees.zeros_like(jax.eval_shape(read, block, ids, *more))
        return lax.fori_loop(0, self.mesh.size, visit, (ids, more, nothing))[2]

    def broadcast(self, block: Tree, id: Array) -> Tree:
        """Within `map`: one client's row of a stack, which every device asks for at once."""
        owner, row = jnp.divmod(id, trees.length(block))
        found = trees.take(block, row)
        if self.mesh.size == 1:
            return found
        return lax.psum(
            trees.where(owner == lax.axis_index(AXIS), found, trees.zeros_like(found)), AXIS
        )

    def _passed_on(self, tree: Tree) -> Tree:
        devices = self.mesh.size
        return lax.ppermute(tree, AXIS, [(at, (at + 1) % devices) for at in range(devices)])

    def _divisible(self, stacks: Tree) -> Tree:
        return (
            stacks
            if self.padded(trees.length(stacks)) == trees.length(stacks)
            else self.pad(stacks)
        )

    def _map_devices(
        self, fn: Callable[[Tree, Tree], Tree], stacks: Tree, blocks: Tree, shared: Tree
    ) -> Tree:
        on_devices = self._on_devices(
            lambda stacks, blocks, shared: fn(stacks, (*blocks, *shared)),
            (_ROWS, _ROWS, PartitionSpec()),
        )
        results = on_devices(self._divisible(stacks), blocks, shared)
        return trees.take(results, slice(trees.length(stacks)))

    def _on_devices(self, fn: Callable[..., Tree], specs: Any = _ROWS) -> Callable[..., Any]:
        return jax.shard_map(fn, mesh=self.mesh, in_specs=specs, out_specs=_ROWS, check_vma=False)

    def _map_shard(self, fn: Callable[..., Tree], *stacks: Tree) -> Tree:
        if self.chunk >= trees.length(stacks) > 1:
            return jax.vmap(fn)(*stacks)
        batch = self.chunk if self.chunk > 1 else None
        return lax.map(lambda row: fn(*row), stacks, batch_size=batch)


def _in_place(fn: Callable[..., Tree], *stacks: Tree) -> Tree:
    """The last stack, with each row replaced by `fn(*rows)`. A map would fill a second stack."""

    def replace(index: Array, last: Tree) -> Tree:
        row = fn(*trees.take((*stacks[:-1], last), index))
        return jax.tree.map(
            partial(lax.dynamic_update_index_in_dim, index=index, axis=0), last, row
        )

    return lax.fori_loop(0, trees.length(stacks), replace, stacks[-1])
