"""What people wait for: whole commands, and a round beside another simulator's."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import CORES, ROOT, TORCH, Worker, measure, race, seconds
from benchmarks.report import Report, require_same

WEIGHTS = "timm/resnet18.a1_in1k"
HEAD = {
    "data.partition": "iid",
    "model.pretrained": WEIGHTS,
    "model.frozen": ["*", "!head"],
    "method.name": "fedavg",
    "train.lr": 1e-3,
    "train.weight_decay": 0,
    "train.batch_size": 32,
}


def frozen_head(report: Report, scratch: Path) -> None:
    """Each of our commands starts with an empty compile cache, unless it says otherwise."""
    data, splits, out = scratch / "images.npz", scratch / "splits.npz", scratch / "out"
    weights = measure("study_inputs.for_a_head", HEAD, data, splits)["weights"]
    keys = [f"{key}={json.dumps(value)}" for key, value in HEAD.items()] + [f"data.source={data}"]
    script = [TORCH, "-m", "benchmarks.torch_head", data, splits, weights, "30"]
    scores = {}

    def ours(rounds: int, is_cold: bool = True) -> None:
        _command(scratch, is_cold, "run", *keys, f"rounds={rounds}")
        scores["ours"] = json.loads((out / "summary.json").read_text())["global"]

    def theirs() -> None:
        scores["theirs"] = float(subprocess.check_output(script, cwd=ROOT))

    short, long, warm, peer = _in_turns(
        report,
        {
            "A frozen ResNet-18's head, 3 rounds": lambda: ours(3),
            "The same, 30 rounds": lambda: ours(30),
            "The same, compile cache warm": lambda: ours(30, is_cold=False),
            "The same, PyTorch": theirs,
        },
    )
    require_same(abs(scores["ours"] - scores["theirs"]), 0.04)
    report.target("A frozen body: time of 30 rounds over 3", long / short, most=1.5)
    report.target(
        "A frozen body: speed over PyTorch's, cold and warm", peer / long, peer / warm, least=1
    )


def demo(report: Report, scratch: Path) -> None:
    def sweep(is_cold: bool) -> Callable[[], None]:
        return lambda: _command(scratch, is_cold, "sweep", "experiments/demo.toml")

    _in_turns(report, {"The demo": sweep(True), "The demo, compile cache warm": sweep(False)})


def pfl(report: Report, scratch: Path) -> None:
    file, name = scratch / "cohort.npz", "FedAvg round of pfl-research's CIFAR-10 benchmark"
    measure("study_inputs.for_pfl", file)
    workers = []
    for start in [
        lambda: Worker("study_inputs.pfl_round"),
        *(lambda n=n: Worker("pfl_peer.rounds", file, n, python=TORCH) for n in {1, CORES}),
    ]:
        workers.append(start())
        _ = workers[-1].figures  # so that it starts alone
    results = race("round", workers)
    ours = report.add(name, workers[0].finish() | results[0])
    theirs = []
    for worker, result in zip(workers[1:], results[1:], strict=True):
        note = f"{result['way']}; {require_same(worker.figures['difference'], 0.03)}"
        theirs.append(report.add(f"{name}, pfl", worker.finish() | result, note=note))
    report.target(f"{name}: speed over pfl's", min(theirs) / ours, least=2)


def _command(scratch: Path, is_cold: bool, *words: str) -> None:
    for folder in ("out", "cache")[: 1 + is_cold]:
        shutil.rmtree(scratch / folder, ignore_errors=True)
    command = [sys.executable, "-m", "lightyear_jax", *words, "--out", str(scratch / "out")]
    environment = os.environ | {"LIGHTYEAR_CACHE": str(scratch / "cache")}
    subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True)


def _in_turns(report: Report, works: dict[str, Callable[[], Any]]) -> list[float]:
    """The median of three turns."""
    times = np.array([[seconds(work)[0] for work in works.values()] for _ in range(3)])
    medians = map(statistics.median, times.T)
    return [report.add(name, {"steady": one}) for name, one in zip(works, medians, strict=True)]
