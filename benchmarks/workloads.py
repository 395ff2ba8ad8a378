"""What is measured against what. Operation counts are those of the matrix products alone."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import CORES, TORCH, Figures, Worker, measure, steady
from benchmarks.kernel_workloads import backends, kernels, ntk_compressed, ntk_graphs, ntk_update
from benchmarks.models import models
from benchmarks.reading import reading
from benchmarks.report import Report, require_same
from benchmarks.settings import (
    CNN_FORWARD,
    CNN_GRADIENT,
    CROWD,
    DFEDAVG,
    FEDVG,
    LIGHTYEAR,
    MLP_GRADIENT,
    race_rounds,
    round_of,
)
from benchmarks.simulated_time import clock, fedbuff
from benchmarks.studies import demo, frozen_head, pfl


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
    entries = {
        f"{name}, {jax}": round_of(settings, python) for python, jax in report.pythons.items()
    }
    peer = Worker("torch_peer.first_round", settings, file, saved["shapes"], python=TORCH)
    same = require_same(peer.figures["difference"], 0.03)
    *ours, theirs = race_rounds(report, entries | {f"{name}, PyTorch": peer}, flops, same)
    report.target(f"{name}: speed over PyTorch's", *(theirs / time for time in ours), least=least)


def lightyear(report: Report, scratch: Path) -> None:
    name, costs = "LIGHTYEAR round", (CNN_GRADIENT, 8 * CNN_FORWARD)
    _against_torch(report, scratch, name, LIGHTYEAR, costs, least=2)
    own = LIGHTYEAR | {"model": {"name": "benchmarks.user_models:UserCNN"}}
    entries = {f"{name}, the built-in CNN": LIGHTYEAR, f"{name}, a user's CNN": own}
    built_in, users = race_rounds(report, {k: round_of(v) for k, v in entries.items()})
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
            f"{method} round, {name}": round_of(
                LIGHTYEAR | {"model": model, "method": {"name": method}}
            )
            for method in ("lightyear_guarded", "lightyear_shielded")
        }
        guarded, shielded = race_rounds(report, entries)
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
        f"FedAvg, {name}": round_of(plain, rounds=rounds),
        f"FedAvg, {name}, with dropout, top-k and privacy": round_of(
            plain | parts | {"network.dropout": 1e-9}, rounds=rounds
        ),
    }
    off, on = race_rounds(report, entries)
    report.target(f"Dropout, top-k and privacy, {name}: time over none", on / off, most=1.3)


def devices(report: Report, scratch: Path) -> None:
    if not report.on_cpu:
        return
    uneven = LIGHTYEAR | {"data": {"clients": 3, "alpha": 0.5}, "method": {"name": "fedavg"}}
    cases = {"LIGHTYEAR": LIGHTYEAR, "DFedAvg": DFEDAVG, "FedVG": FEDVG, "Uneven FedAvg": uneven}
    for name, settings in cases.items():
        entries = {
            f"{name} round, compute.devices {count or 'unset'}": round_of(
                settings | {"compute.devices": count}
            )
            for count in [None, *sorted({1, CORES, 2 * CORES})]
        }
        default, *others = race_rounds(report, entries)
        ratio = default / min(others)
        report.target(f"{name} round: time over the best compute.devices", ratio, most=1.15)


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
        pfl,
        frozen_head,
        demo,
        shield,
        imperfect,
        imperfect_sampled,
        devices,
        ntk_update,
        ntk_compressed,
        ntk_graphs,
        kernels,
        backends,
        scaling,
        population,
        clock,
        fedbuff,
        start_up,
        reading,
    )
}
