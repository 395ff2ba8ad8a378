"""Whole runs at each `compute.matmul`, with a GPU's rounding imitated on the CPU."""

import argparse
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

from benchmarks.rounding import on_tensor_cores
from lightyear_jax.config import loading, parsing
from lightyear_jax.runs.evaluating import evaluation
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing.experiment import prepare

ROUNDS, SEEDS = 12, (0, 1, 2)
_CNN = {
    "data": {"alpha": 100.0, "samples_per_client": 704, "split": [320, 128, 256]},
    "model": {"name": "cnn", "channels": [8, 16], "hidden": 64, "batch_norm": True},
    "attack": {"name": "dynamic", "clients": 4},
}
_KERNELS = {
    "data": {"clients": 20, "partition": "dirichlet_overlap", "alpha": 0.1},
    "data.samples_per_client": 100,
    "data.split": [1, 0, 0],
    "model.hidden": 100,
    "topology": {"name": "regular", "degree": 5, "dynamic": True},
    "method.name": "ntk_dfl",
}
CASES = {
    "LIGHTYEAR": _CNN | {"method.name": "lightyear", "method.tau": 0.9},
    "The guard": _CNN | {"method.name": "lightyear_guarded"},
    "FedVG": _CNN | {"method.name": "fedvg", "attack": {}},
    "NTK-DFL": _KERNELS,
    "NTK-DFL, squared": _KERNELS | {"method.loss": "squared"},
}
_FULL, _ACCELERATOR = (
    {"compute.matmul": "full"},
    {"compute.path": "accelerator", "compute.chunk": 1},
)
WAYS = {
    "Full": (_FULL, None),
    "TF32": ({}, 10),
    "bfloat16": ({}, 7),
    "Full, the accelerator's path": (_FULL | _ACCELERATOR, None),
    "TF32, the accelerator's path": (_ACCELERATOR, 10),
}
"""Each one's settings, and the bits of its factors."""


class Run:
    def __init__(self, name: str, way: str, seed: int) -> None:
        settings, bits = CASES[name] | WAYS[way][0], WAYS[way][1]
        config = parsing.load(settings | {"seed": seed, "rounds": ROUNDS, "compute.devices": 1})
        self._experiment = prepare(loading.load(config))
        self._programs = Programs(self._experiment.method, self._experiment.federation(), seed)
        method, federation = self._programs.method, self._programs.federation
        self.state, key = self._programs.init(), jax.random.key(seed)
        arguments = (key, self.state, federation)
        step = on_tensor_cores(method.step, *arguments, bits=bits) if bits else jax.jit(method.step)
        self.step = lambda state: step(key, state, federation)

    def accuracy(self) -> float:
        scores = evaluation.evaluate(self._experiment, self._programs, self.state)
        return 100 * (scores["honest_mean"] or scores["global"])


def same_choices(found: dict[str, Any], exact: dict[str, Any]) -> float:
    """The share of links accepted alike, of equal numbers of steps, or of a server's weight."""
    for name in ("accepted", "best_step"):
        if name in exact:
            return float(np.mean(found[name] == exact[name]))
    return float(np.minimum(found["weights"], exact["weights"]).sum())


def rows(name: str) -> list[list[str]]:
    """Each way runs by itself for its accuracy, and from the full one's state for its choices."""
    ways = ["Full", *(way for way in list(WAYS)[1:] if ("path" in way) == ("NTK" in name))]
    accuracies, choices = ({way: [] for way in ways} for _ in range(2))
    for seed in SEEDS:
        runs = {way: Run(name, way, seed) for way in ways}
        for _ in range(ROUNDS):
            before = runs["Full"].state
            runs["Full"].state, exact = runs["Full"].step(before)
            for way in ways[1:]:
                choices[way].append(same_choices(runs[way].step(before)[1], exact))
                runs[way].state, _ = runs[way].step(runs[way].state)
        for way, run in runs.items():
            accuracies[way].append(run.accuracy())
    alike = {way: f"{100 * np.mean(shares):.1f}" for way, shares in choices.items() if shares}
    by_seed = {way: ", ".join(f"{one:.1f}" for one in accuracies[way]) for way in ways}
    return [[name, way, by_seed[way], alike.get(way, "")] for way in ways]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {'; '.join(CASES)}")
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}. Choose from: {'; '.join(CASES)}.")
    columns = ["Method", "Products", "Accuracy by seed (%)", "The same choices (%)"]
    table = [row for name in names for row in rows(name)]
    print(tabulate(table, columns, "github", disable_numparse=True))
