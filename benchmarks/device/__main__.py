"""Compares rounds on JAX's default device with the CPU's, and times them beside PyTorch's there."""

import argparse
import importlib.util
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.device.cases import CASES
from benchmarks.harness import CORES, TORCH, Figures, Worker, measure

SECONDS = 420  # after this, no more chunks are tried
TOLERANCE, PEER_TOLERANCE = 0.02, 0.08
"""Shares of the update's norm. Adam, ReLU and an adaptive solver magnify rounding this much."""
COLUMNS = [
    *("Round", "Off the CPU's by", "Compile (s)", "Seconds (chunk), the default first"),
    *("PyTorch loop (s)", "PyTorch vmap (s)", "Speed over the better"),
]


def difference(folder: Path, index: int) -> float:
    """Between the device's first round and the CPU's, as a share of the update's norm."""
    cpu, device = (np.load(folder / f"{index}-{path}.npz") for path in ("cpu", "accelerator"))
    names = [name for name in cpu if name.startswith("after")]
    error = (np.linalg.norm(cpu[name] - device[name]) for name in names)
    update = (np.linalg.norm(cpu[name] - cpu[name.replace("after", "before", 1)]) for name in names)
    return math.hypot(*error) / math.hypot(*update)


def row(name: str, off: float, ours: list[Figures], peers: dict[str, Figures]) -> list[str]:
    def peer(way: str) -> str:
        if way not in peers:
            return ""
        is_same = peers[way]["difference"] <= PEER_TOLERANCE
        return f"{peers[way]['steady']:.3g}" + ("" if is_same else " **differs**")

    cells = [name, f"{off:.1e}" + ("" if off <= TOLERANCE else " **differs**")]
    if not ours:
        return cells + [""] * (len(COLUMNS) - len(cells))
    best, theirs = min(one["steady"] for one in ours), [one["steady"] for one in peers.values()]
    times = ", ".join(f"{one['steady']:.3g} ({one['chunk']})" for one in ours)
    speed = f"{min(theirs) / best:.3g}" if theirs else ""
    return [*cells, f"{ours[0]['compile']:.0f}", times, peer("loop"), peer("vmap"), speed]


def check(folder: Path, small: bool) -> str:
    started, cpu = time.monotonic(), {"JAX_PLATFORMS": "cpu"}
    device = measure("device.ours.device")
    small, shards = small or device["platform"] == "cpu", min(4, max(1, CORES // 4))
    workers = [Worker("device.ours.export", folder, s, environment=cpu) for s in {True, small}]
    workers += [
        Worker("device.ours.results", folder, path, shard, shards, environment=environment)
        for path, environment in {"cpu": cpu, "accelerator": {}}.items()
        for shard in range(shards)
    ]
    for worker in workers:  # nothing is timed yet, so they compile side by side
        worker.finish()
    peers: Figures = {"cases": {}}
    if TORCH.exists() or importlib.util.find_spec("torch"):
        python = TORCH if TORCH.exists() else sys.executable
        arguments = (folder, device["platform"], small)
        peers = measure("device.torch_rounds.timings", *arguments, python=python)
    ours = measure("device.ours.timings", small, started + SECONDS - time.monotonic())
    rows = [
        row(name, difference(folder, n), ours["cases"].get(name), peers["cases"].get(name, {}))
        for n, name in enumerate(CASES)
    ]
    has_peer = any(peers["cases"].values())
    peer = f"PyTorch {peers['torch']}" if has_peer else "no PyTorch that can use it"
    sizes = "cut down" if small else "at full size"
    title = f"{device['device']}, with JAX {device['jax']} and {peer}. The rounds are {sizes}."
    table = [f"| {' | '.join(cells)} |" for cells in [COLUMNS, ["---"] * len(COLUMNS), *rows]]
    return "\n".join([title, "", *table, ""])


parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
parser.add_argument("--small", action="store_true", help="time cut-down rounds, as on a CPU")
parser.add_argument("--out", type=Path, default=Path("out/check-device.md"), help="for the table")
arguments = parser.parse_args()
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
with tempfile.TemporaryDirectory() as scratch:
    text = check(Path(scratch), arguments.small)
arguments.out.parent.mkdir(parents=True, exist_ok=True)
arguments.out.write_text(text)
print(text)
sys.exit("Some results differ: see the table." if "**differs**" in text else 0)
