"""An H100 SXM as its maker describes it, and programs compiled for some that are not there."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from benchmarks.harness import ROOT

WHEELS = ROOT / ".venv-compiler"
MEMORY = 80e9
USABLE = 0.75 * MEMORY  # JAX's default share
BANDWIDTH, LINK, CACHE = 3.35e12, 450e9, 50 * 2**20
FLOPS = {"fp32": 67e12, "tf32": 495e12, "bf16": 989e12}
LEAST_LAUNCH = 1e-6

_DESCRIPTION = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "device_memory_size": int(MEMORY),
    "memory_bandwidth": int(BANDWIDTH),
    "l2_cache_size": CACHE,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    **{
        f"thread_dim_limit_{axis}": most for axis, most in zip("xyz", (1024, 1024, 64), strict=True)
    },
    **{
        f"block_dim_limit_{axis}": 2**bits - 1
        for axis, bits in zip("xyz", (31, 16, 16), strict=True)
    },
}


def environment() -> dict[str, str]:
    """For a process that compiles. Tuning kernels would need a card to time them on."""
    flags = f"--xla_gpu_cuda_data_dir={WHEELS / 'nvidia' / 'cu13'} --xla_gpu_autotune_level=0"
    flags += " " + os.environ.get("XLA_FLAGS", "")
    return {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags, "PYTHONPATH": str(WHEELS)}


def cards(count: int) -> list[Any]:
    from jax.experimental import topologies

    fields = " ".join(f"{name}: {value}" for name, value in _DESCRIPTION.items())
    target = f"""gpu_device_info {{ {fields} }} dnn_version_info {{ major: 9 minor: 12 }}
        platform_name: "CUDA" device_description_str: "NVIDIA H100" """
    described = {"target_config": target, "topology": f"1x1x{count}"}
    return list(topologies.get_topology_desc("h100", "cuda", **described).devices)


@contextlib.contextmanager
def standing_in(count: int) -> Iterator[None]:
    """A run is planned for these cards, and whatever it would put on them is only a shape."""
    import jax

    def shape_alone(shape: Any, sharding: Any, read: Callable[..., Any]) -> Any:
        dtype = read(tuple(slice(0, 0) for _ in shape)).dtype
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype), sharding=sharding)

    with (
        mock.patch("lightyear_jax.runs.placing.devices.available", return_value=cards(count)),
        mock.patch("jax.make_array_from_callback", shape_alone),
    ):
        yield
