"""What this machine offers: a cache folder, cores and RAM."""

import contextlib
import os
import sys
from pathlib import Path

import platformdirs
import psutil

from lightyear_jax.core.errors import InputError, human_bytes

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cache_folder() -> Path:
    chosen = os.environ.get("LIGHTYEAR_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("lightyear_jax")


def private_cache(name: str) -> Path:
    """A folder of the cache that only its owner can enter. Another user's raises an `OSError`."""
    folder = cache_folder() / name
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def ram_bytes() -> int:
    """The machine's memory, or its container's, job's or this process's limit if that is lower."""
    limits = [int(psutil.virtual_memory().total)]
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [limit for (limit,) in _cgroup_limits("memory", name)]
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def cores() -> int:
    """The cores that this process may use, by its affinity and its container's or job's quota."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = _cgroup_limits("cpu", "cpu.max")
    quotas += _cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([allowed, *(-(-quota // period) for quota, period in quotas if quota > 0)])


def _cgroup_limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files, for the process's cgroup and each above it that sets them."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    limits = []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue  # version 1 has a tree for each controller, and version 2 one for all
        own = Path(group.lstrip("/"))
        for folder in (_CGROUPS / controllers / part for part in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                limits.append(list(map(int, words)))
    return limits


def require_ram(needed: int, what: str, remedies: str) -> None:
    """Refuse, before anything is allocated, to hold more than the machine can."""
    if needed > 0.9 * ram_bytes():
        raise InputError(
            f"{what} would take {human_bytes(needed)}, and this machine has "
            f"{human_bytes(ram_bytes())} of memory. {remedies}"
        )


def mapped_share() -> float:
    """The share in use of the memory regions that Linux allows a process; 0 on other systems."""
    limit = Path("/proc/sys/vm/max_map_count")
    if not limit.exists():
        return 0
    return Path("/proc/self/maps").read_bytes().count(b"\n") / int(limit.read_text())
