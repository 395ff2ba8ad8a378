"""Choosing devices, joining a cluster, and the few things that its processes must agree on."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from lightyear_jax.config.sections import ComputeOptions
from lightyear_jax.core.errors import InputError
from lightyear_jax.host import machine

# XLA aborts the process when a CPU device waits 40 s for another, as one with little data does.
# So it only warns, and `watchdog` tells such a wait from a deadlock.
_PATIENCE = [
    f"--xla_cpu_collective_call_{event}_timeout_seconds={seconds}"
    for event, seconds in {"warn_stuck": 1800, "terminate": 10**8}.items()
]


def available(compute: ComputeOptions) -> list[Any]:
    """The devices that a run may use. In a cluster, `compute.devices` counts all processes'."""
    reserve_cpu_devices([compute])
    _join_cluster(compute)
    devices = jax.devices()
    wanted = compute.devices or len(devices)
    if wanted > len(devices) or (jax.process_count() > 1 and wanted != len(devices)):
        remedy = (
            f"set JAX_NUM_CPU_DEVICES={wanted} before JAX starts" if is_one_cpu() else "unset it"
        )
        raise InputError(
            f"compute.devices = {wanted}, and JAX has {len(devices)}. Lower it, or {remedy}."
        )
    return list(devices[:wanted])


def counts_to_try(compute: ComputeOptions, devices: int, clients: int, busy: int) -> list[int]:
    """How many of `devices` to use for `clients` at once, best first. Fewer take less memory.

    A count is left out if one less gives the busiest device no more clients, or if it is over
    the `busy` that have work. The cores of a CPU then share that work.
    """
    if compute.devices or not is_one_cpu():
        return [devices]
    loads = {-(-clients // count) for count in range(1, min(devices, busy) + 1)}
    return [-(-clients // load) for load in sorted(loads)]


def reserve_cpu_devices(runs: Sequence[ComputeOptions]) -> None:
    """Split the CPU into enough devices for `runs`, which is possible only before JAX computes."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_cpu_collective_call" not in flags:
        os.environ["XLA_FLAGS"] = " ".join([*_PATIENCE, flags]).strip()
    reserved = getattr(jax.config, "jax_num_cpu_devices", -1)
    is_chosen = reserved > 0 or "xla_force_host_platform_device_count" in flags

    def wanted(compute: ComputeOptions) -> int:
        if compute.devices:
            return -(-compute.devices // (compute.processes or 1))
        return 1 if is_chosen or compute.coordinator else machine.cores()

    if (count := max(map(wanted, runs))) > max(1, reserved):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def on_cpu(compute: ComputeOptions) -> bool:
    """Whether to take the path of a CPU, whose loops end where each client's samples do."""
    is_cpu = compute.path == "cpu" or (compute.path == "auto" and jax.default_backend() == "cpu")
    return is_cpu and not compute.differentiable


def byte_budget(compute: ComputeOptions, devices: Sequence[Any]) -> int:
    """The bytes that each of `devices` may use."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    share = machine.ram_bytes() // len(local)
    if not compute.memory:
        return int((local[0].memory_stats() or {}).get("bytes_limit", share))
    is_our_split = len(local) > 1 and is_one_cpu() and not compute.devices
    return min(int(compute.memory * 1e9), share) if is_our_split else int(compute.memory * 1e9)


def share_gpus() -> None:
    """Take a GPU's memory as it is needed. JAX would claim most of it at the start."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def is_leader() -> bool:
    """Whether this process writes the results."""
    return jax.process_index() == 0


def largest(value: int) -> int:
    """The largest `value` of any process. It waits for them all."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def is_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def is_one_cpu() -> bool:
    """Whether all devices are parts of this process's CPU."""
    return jax.default_backend() == "cpu" and jax.process_count() == 1


def _join_cluster(compute: ComputeOptions) -> None:
    place = (compute.coordinator, compute.processes, compute.process, compute.local_devices)
    if set(place) == {None} or jax.distributed.is_initialized():
        return
    # That service takes SIGTERM for itself, and the run would go on until it is killed.
    jax.config.update("jax_enable_preemption_service", False)
    own = None if compute.local_devices is None else np.ravel(compute.local_devices).tolist()
    if compute.coordinator == "auto":
        jax.distributed.initialize(None, compute.processes, compute.process, own)
    else:
        _join_at_address(compute, own)
    # CPUs connect at their first collective, and give up on a host that is 30 s late for it.
    largest(0)


def _join_at_address(compute: ComputeOptions, own: list[int] | None) -> None:
    address, _, port = (compute.coordinator or "").rpartition(":")
    if not (address and port.isdecimal()) or compute.process not in range(compute.processes or 0):
        raise InputError(
            "To join a cluster, set compute.coordinator = host:port, compute.processes, and "
            "compute.process from 0 to one less; or set compute.coordinator = auto alone. "
            "Outside a cluster, unset them and compute.local_devices."
        )
    local = address in ("localhost", "[::1]") or address.startswith("127.")
    jax.distributed.initialize(
        compute.coordinator,
        compute.processes,
        compute.process,
        own,
        cluster_detection_method="deactivate",
        coordinator_bind_address=compute.coordinator if local else None,
    )
