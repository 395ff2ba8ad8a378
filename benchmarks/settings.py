"""The rounds that several benchmarks time, and how they are raced."""

import sys
from typing import Any

from benchmarks.harness import Worker, race
from benchmarks.report import Report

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


def round_of(settings: dict[str, Any], python: str = sys.executable, rounds: int = 1) -> Worker:
    worker = Worker("rounds.first_round", settings, rounds, python=python)
    _ = worker.figures  # so that it compiles alone
    return worker


def race_rounds(
    report: Report, entries: dict[str, Worker], flops: float = 0, remark: str = ""
) -> list[float]:
    """Race the workers, and report each under its name. `remark` is about the last."""
    results = race("round", list(entries.values()))
    for (name, worker), result in zip(entries.items(), results, strict=True):
        note = result["way"] and f"{result['way']}; {remark}"
        report.add(name, worker.finish() | result, flops, note)
    return [result["steady"] for result in results]
