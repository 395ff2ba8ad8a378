"""Choosing devices, joining a cluster, and the few things that its processes must agree on."""

import contextlib

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from lightyear_jax.core import host
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.mapping import AXIS
from lightyear_jax.runs.sections import ComputeOptions


def mesh_for(compute: ComputeOptions) -> Mesh:
    """The run's devices. In a cluster, `compute.devices` counts those of all processes."""
    if compute.devices:
        reserve_cpu_devices(-(-compute.devices // (compute.processes or 1)))
    _join_cluster(compute)
    devices = jax.devices()
    wanted = compute.devices or len(devices)
    if wanted > len(devices) or (jax.process_count() > 1 and wanted != len(devices)):
        started = jax.default_backend() == "cpu" and jax.process_count() == 1
        remedy = f"set JAX_NUM_CPU_DEVICES={wanted} before JAX starts" if started else "unset it"
        raise InputError(
            f"compute.devices = {wanted}, and JAX has {len(devices)}. Lower it, or {remedy}."
        )
    return Mesh(np.array(devices[:wanted]), (AXIS,))


def reserve_cpu_devices(count: int) -> None:
    """Split the CPU into `count` devices, which is possible only before JAX first computes."""
    if count > max(1, getattr(jax.config, "jax_num_cpu_devices", 1)):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def on_cpu(compute: ComputeOptions) -> bool:
    return compute.path == "cpu" or (compute.path == "auto" and jax.default_backend() == "cpu")


def memory_budget(compute: ComputeOptions, mesh: Mesh) -> int:
    """The bytes that one device may use."""
    if compute.memory:
        return int(compute.memory * 1e9)
    statistics = mesh.local_devices[0].memory_stats() or {}
    return int(statistics.get("bytes_limit", host.memory_bytes() // len(mesh.local_devices)))


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent compile cache, unless the user has placed it already."""
    if not getattr(jax.config, "jax_compilation_cache_dir", None):
        jax.config.update("jax_compilation_cache_dir", str(host.cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def is_leader() -> bool:
    """Whether this process writes the results."""
    return jax.process_index() == 0


def largest(value: int) -> int:
    """The largest `value` of any process. It waits for them all."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def _join_cluster(compute: ComputeOptions) -> None:
    place = (compute.processes, compute.process)
    if compute.coordinator is None and place == (None, None):
        return
    if jax.distributed.is_initialized():
        return
    if compute.coordinator == "auto":
        jax.distributed.initialize(num_processes=compute.processes, process_id=compute.process)
        return
    address, _, port = (compute.coordinator or "").rpartition(":")
    if not (address and port.isdecimal()) or compute.process not in range(compute.processes or 0):
        raise InputError(
            "To join a cluster, set compute.coordinator = host:port, compute.processes, and "
            "compute.process from 0 to one less; or set compute.coordinator = auto alone."
        )
    local = address in ("localhost", "[::1]") or address.startswith("127.")
    jax.distributed.initialize(
        compute.coordinator,
        compute.processes,
        compute.process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=compute.coordinator if local else None,
    )
