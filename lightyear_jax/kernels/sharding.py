"""A kernel's rows, divided among devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lightyear_jax.core.trees import Tree


def devices_of(x: Any) -> Sequence[Any]:
    """Those among which an array is divided. None are known of a traced one."""
    if not isinstance(x, Array) or isinstance(x, jax.core.Tracer) or x.is_fully_replicated:
        return ()
    return list(x.sharding.mesh.devices.flat) if isinstance(x.sharding, NamedSharding) else ()


def by_rows(
    between: Callable[[Tree, Array, Array], Array],
    params: Tree,
    x: Array,
    x2: Array,
    devices: Sequence[Any],
    axis: int,
) -> Array:
    """`between(params, a device's share of x, x2)`, joined along the result's `axis`."""
    mesh = Mesh(np.array(devices), "rows")
    whole, rows = PartitionSpec(), PartitionSpec("rows")
    params, x, x2 = jax.device_put((params, x, x2), NamedSharding(mesh, whole))
    result = PartitionSpec(*[None] * axis, "rows")
    shared = jax.shard_map(
        between, mesh=mesh, in_specs=(whole, rows, whole), out_specs=result, check_vma=False
    )

    def padded(params: Tree, x: Array, x2: Array) -> Array:
        spare = [(0, -len(x) % len(devices))] + [(0, 0)] * (x.ndim - 1)
        kernel = shared(params, jnp.pad(x, spare, mode="edge"), x2)
        return jax.lax.slice_in_dim(kernel, 0, len(x), axis=axis)

    return jnp.asarray(jax.jit(padded)(params, x, x2))
