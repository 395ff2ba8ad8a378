"""What is measured against what. Operation counts are those of the matrix products alone."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import CORES, TORCH, Figures, Worker, measure, race, steady
from benchmarks.models import models
from benchmarks.report import Report, require_same

# Operations of one image's forward pass, and of its gradient, which skips the image's own.
CNN_FORWARD = 2 * (784 * 25 * 32 + 196 * 800 * 64 + 3136 * 512 + 512 * 10)
CNN_GRADIENT = 3 * CNN_FORWARD - 2 * 784 * 25 * 32
MLP_GRADIENT = 2 * (2 * 784 * 100 + 3 * 100 * 10)

LIGHTYEAR = {
    "data": {"samples_per_client": 704, "split": [320, 128, 256]},
    "model": {"name": "cnn", "dropout": 0.5},
    "train": {"lr": 1e-3, "weight_decay": 1e-4, "batch_size": 32},
    "method": {"name": "lightyear"},
}
DFEDAVG = {
    "data": {
        "source": "fashion_mnist",
        "partition": "dirichlet_overlap",
        "samples_per_client": 200,
        "split": [1, 0, 0],
    },
    "data.clients": 300,
    "model": {"hidden": 100},
    "train": {"optimizer": "sgd", "lr": 0.1, "batch_size": 25, "epochs": 5},
    "topology": {"name": "regular", "degree": 5},
    "method": {"name": "dfedavg"},
}
FEDVG = {
    "data": {"source": "fashion_mnist", "clients": 100, "split": [0.8, 0.1, 0.1]},
    "model": {"hidden": 100},
    "train": {"optimizer": "sgd", "lr": 0.01, "batch_size": 32, "epochs": 5},
    "method": {"name": "fedvg", "clients_per_round": 10},
}
CROWD = {
    "data": {**DFEDAVG["data"], "samples_per_client": 32},
    "model": {"hidden": 100},
    "train": {"optimizer": "sgd", "lr": 0.1, "batch_size": 16},
    "method": {"name": "fedavg", "clients_per_round": 1000},
    "eval.every": 10,
    "rounds": 10,
}


def _round(settings: dict[str, Any], python: str = sys.executable, rounds: int = 1) -> Worker:
    worker = Worker("rounds.first_round", settings, rounds, python=python)
    _ = worker.figures  # so that it compiles alone
    return worker


def _rounds(
    report: Report, entries: dict[str, Worker], flops: float = 0, remark: str = ""
) -> list[float]:
    """Race the workers, and report each under its name. `remark` is about the last."""
    results = race("round", list(entries.values()))
    for (name, worker), result in zip(entries.items(), results, strict=True):
        note = result["way"] and f"{result['way']}; {remark}"
        report.add(name, worker.finish() | result, flops, note)
    return [result["steady"] for result in results]


def _against_torch(
    report: Report,
    scratch: Path,
    name: str,
    settings: dict[str, Any],
    costs: tuple[int, int],
    least: float,
) -> None:
    """`costs` are the operations for each image trained on, and for each validated on."""
    file = scratch / "round.npz"
    model = settings["model"] | ({"dropout": 0.0} if "dropout" in settings["model"] else {})
    saved = measure("rounds.export_round", settings | {"model": model}, file)
    flops = saved["trained"] * costs[0] + saved["validated"] * costs[1]
    entries = {f"{name}, {jax}": _round(settings, python) for python, jax in report.pythons.items()}
    peer = Worker("torch_peer.first_round", settings, file, saved["shapes"], python=TORCH)
    same = require_same(peer.figures["difference"], 0.03)
    *ours, theirs = _rounds(report, entries | {f"{name}, PyTorch": peer}, flops, same)
    report.target(f"{name}: speed over PyTorch's", *(theirs / time for time in ours), least=least)


def lightyear(report: Report, scratch: Path) -> None:
    name, costs = "LIGHTYEAR round", (CNN_GRADIENT, 8 * CNN_FORWARD)
    _against_torch(report, scratch, name, LIGHTYEAR, costs, least=1.2)
    own = LIGHTYEAR | {"model": {"name": "benchmarks.user_models:UserCNN"}}
    entries = {f"{name}, the built-in CNN": LIGHTYEAR, f"{name}, a user's CNN": own}
    built_in, users = _rounds(report, {k: _round(v) for k, v in entries.items()})
    report.target("A user's CNN: time over the built-in one's", users / built_in, most=1.2)


def dfedavg(report: Report, scratch: Path) -> None:
    _against_torch(report, scratch, "DFedAvg round", DFEDAVG, (MLP_GRADIENT, 0), least=3)


def fedvg(report: Report, scratch: Path) -> None:
    costs = (MLP_GRADIENT, 10 * MLP_GRADIENT)
    _against_torch(report, scratch, "FedVG round", FEDVG, costs, least=2)


def shield(report: Report, scratch: Path) -> None:
    small = {"name": "cnn", "channels": [8, 16], "hidden": 64}
    for name, model in {"MLP": {}, "small CNN": small, "paper's CNN": LIGHTYEAR["model"]}.items():
        entries = {
            f"{method} round, {name}": _round(
                LIGHTYEAR | {"model": model, "method": {"name": method}}
            )
            for method in ("lightyear_guarded", "lightyear_shielded")
        }
        guarded, shielded = _rounds(report, entries)
        report.target(f"The shield, {name}: time over the guard's", shielded / guarded, most=1.5)


def imperfect(report: Report, scratch: Path) -> None:
    _time_imperfect(report, "8 clients", LIGHTYEAR, rounds=1)


def imperfect_sampled(report: Report, scratch: Path) -> None:
    """Under privacy the cohorts differ in size, so several rounds are timed together."""
    data = LIGHTYEAR["data"] | {"source": "fashion_mnist", "clients": 40}
    sampled = LIGHTYEAR | {"data": data, "method.clients_per_round": 8}
    _time_imperfect(report, "8 of 40, 12 rounds", sampled, rounds=12)


def _time_imperfect(report: Report, name: str, settings: dict[str, Any], rounds: int) -> None:
    """Absent clients train nothing, so the dropout is one that takes nobody."""
    plain = settings | {"method": {"name": "fedavg"}}
    parts = {"compression.name": "top_k", "privacy": {"clip": 1.0, "noise": 0.01}}
    entries = {
        f"FedAvg, {name}": _round(plain, rounds=rounds),
        f"FedAvg, {name}, with dropout, top-k and privacy": _round(
            plain | parts | {"network.dropout": 1e-9}, rounds=rounds
        ),
    }
    off, on = _rounds(report, entries)
    report.target(f"Dropout, top-k and privacy, {name}: time over none", on / off, most=1.3)


def devices(report: Report, scratch: Path) -> None:
    if not report.on_cpu:
        return
    uneven = LIGHTYEAR | {"data": {"clients": 3, "alpha": 0.5}, "method": {"name": "fedavg"}}
    cases = {"LIGHTYEAR": LIGHTYEAR, "DFedAvg": DFEDAVG, "FedVG": FEDVG, "Uneven FedAvg": uneven}
    for name, settings in cases.items():
        entries = {
            f"{name} round, compute.devices {count or 'unset'}": _round(
                settings | {"compute.devices": count}
            )
            for count in [None, *sorted({1, CORES, 2 * CORES})]
        }
        default, *others = _rounds(report, entries)
        ratio = default / min(others)
        report.target(f"{name} round: time over the best compute.devices", ratio, most=1.15)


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
    times, matrices = [], []
    for backend in backends:
        figures = measure("kernels.kernel", model, size, backend, scratch / "kernel.npy")
        matrices.append(np.load(scratch / "kernel.npy"))
        difference = np.abs(matrices[-1] - matrices[0]).max() / matrices[0].max()
        label = f"neural-tangents {backend}" if isinstance(backend, int) else backend
        note = require_same(difference, 1e-3) if times else ""
        times.append(report.add(f"Kernel, {model}, N = {size:,}, {label}", figures, note=note))
    return times


def kernels(report: Report, scratch: Path) -> None:
    # Left out, as they take over 4 GB and are slower: implementation 2, and 1 on the MLP.
    for model, size, theirs, least in [("mlp", 1200, [3], 2), ("cnn", 128, [1, 3], 1)]:
        ours, *others = _kernels(report, scratch, model, size, ["auto", *theirs])
        report.target(
            f"Kernel, {model}: speed over neural-tangents' best", min(others) / ours, least=least
        )


def backends(report: Report, scratch: Path) -> None:
    for model, size in [("mlp", 100), ("mlp", 300), ("cnn", 16), ("cnn", 48)]:
        _kernels(report, scratch, model, size, ["structured", "jacrev", "neural_tangents"])


def scaling(report: Report, scratch: Path) -> None:
    runs: dict[int, Figures] = {}
    for clients in (300, 3000, 10_000):
        one_epoch = {
            "train": {**DFEDAVG["train"], "epochs": 1},
            "data.clients": clients,
            "rounds": 3,
        }
        runs[clients] = figures = measure("rounds.whole_run", DFEDAVG | one_epoch)
        note = f"`check` predicts {figures['predicted'] / 1e9:.2f} GB"
        report.add(f"DFedAvg run, {clients:,} clients", figures, note=note)
    for key, name in {"steady": "time", "memory": "memory"}.items():
        report.target(f"3,000 clients over 300: {name}", runs[3000][key] / runs[300][key], most=12)
    report.target("10,000 clients: peak memory in GB", runs[10_000]["memory"] / 1e9, most=12)
    errors = [np.exp(abs(np.log(run["predicted"] / run["memory"]))) for run in runs.values()]
    report.target("`check`'s worst factor of error in memory", max(errors), most=2)


def population(report: Report, scratch: Path) -> None:
    runs = {}
    for clients in (10_000, 1_000_000):
        runs[clients] = figures = measure("rounds.whole_run", CROWD | {"data.clients": clients})
        note = f"`check` predicts {figures['predicted'] / 1e9:.2f} GB"
        report.add(f"FedAvg run, 1,000 a round of {clients:,} clients", figures, note=note)
    few, many = runs.values()
    report.target("A million clients over 10,000: time", many["steady"] / few["steady"], most=1.5)
    report.target("A million clients: peak memory in GB", many["memory"] / 1e9, most=8)


def start_up(report: Report, scratch: Path) -> None:
    def python(name: str, *words: str) -> float:
        def call() -> None:
            out = ["--out", tempfile.mkdtemp(dir=scratch)] if "run" in words else []
            environment = os.environ | {"LIGHTYEAR_CACHE": str(scratch / "cache")}
            subprocess.run(
                [sys.executable, *words, *out], env=environment, capture_output=True, check=True
            )

        call()  # fills the compile cache
        return report.add(name, {"steady": steady(call)})

    stack = python(
        "Importing JAX, Flax, Optax and Orbax", "-c", "import flax.linen, optax, orbax.checkpoint"
    )
    helping = python("`lightyear --help`", "-m", "lightyear_jax", "--help")
    running = python("A default run, compile cache warm", "-m", "lightyear_jax", "run")
    report.target("`--help`: time over that import", helping / stack, most=0.2)
    report.target("A default run: time over that import", running / stack, most=3)


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        models,
        lightyear,
        dfedavg,
        fedvg,
        shield,
        imperfect,
        imperfect_sampled,
        devices,
        ntk_update,
        kernels,
        backends,
        scaling,
        population,
        start_up,
    )
}
