"""The benchmarks of kernels, and of the rounds that train by them."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import TORCH, Worker, measure
from benchmarks.report import Report, require_same
from benchmarks.settings import DFEDAVG, MLP_GRADIENT, race_rounds, round_of

NTK_DFL = {"data": DFEDAVG["data"], "model": DFEDAVG["model"], "method.name": "ntk_dfl"}


def ntk_update(report: Report, scratch: Path) -> None:
    figures = measure("kernels.update", 1200, scratch / "update.npz")
    flops = 1200**2 * (900 + 20 * figures["evaluations"]) + 8 * 1200 * MLP_GRADIENT
    ours = report.add("NTK-DFL update", figures, flops, f"{figures['evaluations']} ODE evaluations")
    peer = measure(
        "torch_peer.explicit_update", scratch / "update.npz", figures["shapes"], python=TORCH
    )
    note = f"{peer['kernel']:.1f} s for J and J Jᵀ; {require_same(peer['difference'], 0.08)}"
    route = report.add("NTK-DFL update, explicit Jacobian", peer, 2 * 1200**2 * 795_100, note)
    report.target("NTK-DFL update: speed over J and J Jᵀ alone", peer["kernel"] / ours, least=200)
    report.target("NTK-DFL update: speed over the explicit route's", route / ours, least=300)


def _kernels(
    report: Report, scratch: Path, model: str, size: int, backends: list[Any]
) -> list[float]:
    times, matrices, file = [], [], scratch / "kernel.npy"
    for backend in backends:
        if backend == "torch.func":
            measure("kernels.export", model, size, inputs := scratch / "inputs.npz")
            figures = measure("torch_kernels.kernel", model, inputs, file, python=TORCH)
        else:
            figures = measure("kernels.kernel", model, size, backend, file)
        matrices.append(np.load(file))
        difference = np.abs(matrices[-1] - matrices[0]).max() / matrices[0].max()
        label = f"neural-tangents {backend}" if isinstance(backend, int) else backend
        note = require_same(difference, 1e-3) if times else ""
        times.append(report.add(f"Kernel, {model}, N = {size:,}, {label}", figures, note=note))
    return times


def kernels(report: Report, scratch: Path) -> None:
    # Left out, as they take over 4 GB and are slower: implementation 2, and 1 but on the CNN.
    for model, size, theirs, least in [
        ("mlp", 1200, [3], 2),
        ("cnn", 128, [1, 3], 4),
        ("resnet", 32, [3, "torch.func"], 2),
    ]:
        ours, *others = _kernels(report, scratch, model, size, ["auto", *theirs])
        report.target(
            f"Kernel, {model}: speed over the best peer's", min(others) / ours, least=least
        )


def backends(report: Report, scratch: Path) -> None:
    for model, size in [("mlp", 100), ("mlp", 300), ("cnn", 16), ("cnn", 48)]:
        _kernels(report, scratch, model, size, ["structured", "jacrev", "neural_tangents"])


def ntk_compressed(report: Report, scratch: Path) -> None:
    """With the paper's subsampling and projection in both, and its neighbourhoods of six."""
    plain = NTK_DFL | {"data.clients": 6, "method.subsample": 5, "method.projection": 200}
    ways = {"plain": {}, "top half": {"method.top_k": 0.5}, "6 bits": {"method.bits": 6}}
    entries = {f"NTK-DFL round, {name}": round_of(plain | more) for name, more in ways.items()}
    exact, *others = race_rounds(report, entries)
    for name, time in zip(list(entries)[1:], others, strict=True):
        report.target(f"{name}: time over the plain one's", time / exact, most=4)


def ntk_graphs(report: Report, scratch: Path) -> None:
    for name, clients in [("star", 12), ("erdos_renyi", 30)]:
        settings = NTK_DFL | {"data.clients": clients, "topology.name": name}
        entries = {
            f"NTK-DFL round, {name}": round_of(settings),
            "Its updates at their real sizes": Worker("kernels.real_sizes", settings),
        }
        whole, real = race_rounds(report, entries)
        report.target(f"NTK-DFL round, {name}: time over its real sizes'", whole / real, most=1.3)
