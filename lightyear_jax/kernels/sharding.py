"""A kernel's rows, divided among devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels.blocks import mirrored


def devices_of(x: Any) -> Sequence[Any]:
    """Those among which an array is divided. None are known of a traced one."""
    if not isinstance(x, Array) or isinstance(x, jax.core.Tracer) or x.is_fully_replicated:
        return ()
    return list(x.sharding.mesh.devices.flat) if isinstance(x.sharding, NamedSharding) else ()


def by_rows(
    between: Callable[[Tree, Array, Array | None], Array],
    params: Tree,
    x: Array,
    x2: Array | None,
    devices: Sequence[Any],
    axis: int,
) -> Array:
    """`between(params, a device's share of x, x2)`, joined along the result's `axis`.

    Without `x2` the kernel is symmetric, and a device computes only half of its rows' tiles.
    """
    mesh, count = Mesh(np.array(devices), "rows"), len(devices)
    whole = PartitionSpec()
    params, x, x2 = jax.device_put((params, x, x2), NamedSharding(mesh, whole))

    def on_device(params: Tree, blocks: Array, x2: Array | None) -> Array:
        own = lax.axis_index("rows")
        if x2 is not None:
            return between(params, blocks[own], x2)

        def with_later(hop: Array) -> Array:
            return between(params, blocks[own], blocks[(own + hop) % count])

        tiles, hops = {0: between(params, blocks[own], None)}, range(1, count // 2 + 1)
        ahead = lax.map(with_later, np.array(hops, int))
        for hop, tile in zip(hops, ahead, strict=True):
            tiles[hop] = tile
            if 2 * hop < count:  # of two opposite devices, each has computed its own
                onward = [(one, (one + hop) % count) for one in range(count)]
                tiles[-hop] = lax.ppermute(mirrored(tile, axis), "rows", onward)
        rows = jnp.concatenate([jnp.zeros_like(tiles[0])] * count, axis + 1)
        for hop, tile in tiles.items():
            first = (own + hop) % count * blocks.shape[1]
            rows = lax.dynamic_update_slice_in_dim(rows, tile, first, axis + 1)
        return lax.slice_in_dim(rows, 0, len(x), axis=axis + 1)

    result = PartitionSpec(*[None] * axis, "rows")
    shared = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=result, check_vma=False)

    def padded(params: Tree, x: Array, x2: Array | None) -> Array:
        spare = [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1)
        blocks = jnp.pad(x, spare, mode="edge").reshape(count, -1, *x.shape[1:])
        return lax.slice_in_dim(shared(params, blocks, x2), 0, len(x), axis=axis)

    return jnp.asarray(jax.jit(padded)(params, x, x2))
