"""The worst cases and the heat map of a sweep whose numbers are written here."""

import json

import numpy as np
import pytest

from tests.helpers import read_table

# Each seed's honest_mean; None diverged, and an empty list never ran.
SCORES = {
    "$mean$": {"noise": [0.9, None], "ipm": [0.2, 0.4], "backdoor": [0.9, 0.9], "none": [0.9, 0.9]},
    "krum": {"noise": [0.7, 0.7], "ipm": [0.5, 0.7], "backdoor": [0.8, 0.8], "none": [0.1, 0.1]},
    "slow": {"noise": [0.65, 0.65], "ipm": [], "backdoor": [0.7, 0.7], "none": [0.7, 0.7]},
}


@pytest.fixture
def folder(tmp_path):
    cells = []
    for variant, attack, seed in np.ndindex(3, 4, 2):
        variant, attack = list(SCORES)[variant], list(SCORES["krum"])[attack]
        run = tmp_path / "runs" / str(len(cells))
        about = {
            "variant": variant,
            "point": {"attack": {"name": attack, "start": 2}},
            "seed": seed,
        }
        cells.append(about | {"candidate": {}, "rounds": 1, "run": run.name, "refusal": None})
        for score in SCORES[variant][attack][seed : seed + 1]:
            line = {"format_version": 1, "round": 1, "bytes_sent": 1, "honest_mean": score}
            line |= {"per_client": [score, 0], "diverged": score is None}
            line |= {"attack_success": score / 2} if attack == "backdoor" else {}
            run.mkdir(parents=True)
            (run / "metrics.jsonl").write_text(json.dumps(line) + "\n")
            (run / "summary.json").write_text(
                json.dumps(line | {"metric": "accuracy", "attackers": [1] * (attack != "none")})
            )
    (tmp_path / "sweep.json").write_text(json.dumps({"format_version": 1, "cells": cells}))
    return tmp_path


def test_worst_cases_and_heat_map(lightyear, folder, figures, monkeypatch):
    monkeypatch.setattr("lightyear_jax.reporting.figures._NAMES", ["leaderboard"])
    assert lightyear("report", folder)[0] == 0
    wanted = [
        "| slow | 65.0 ± 0.0 (2) | noise (1 of 4 attacks lack runs) | 35.0 ± 0.0 (2) | backdoor |",
        "| krum | 60.0 ± 14.1 (2) | ipm | 40.0 ± 0.0 (2) | backdoor |",
        r"| \$mean\$ | 90.0 (1; 1 diverged) | noise | 45.0 ± 0.0 (2) | backdoor |",
    ]
    assert "\n".join(wanted) in read_table(folder / "table.md")
    ax = figures["leaderboard"].axes[0]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["slow", "krum", "$mean$"]
    assert [label.get_text() for label in ax.get_xticklabels()] == list(SCORES["krum"])
    assert " ".join(text.get_text() for text in ax.texts) == "65 – 70 70 70 60 80 10 90× 30 90 90"
    np.testing.assert_allclose(ax.images[0].get_array()[1], [70, 60, 80, 10])


@pytest.mark.usefixtures("no_figures")
def test_the_worst_attack_success_is_the_highest(lightyear, folder):
    assert lightyear("report", folder, "--metric", "attack_success")[0] == 0
    table = read_table(folder / "table.md").partition("worst attack")[2]
    assert table.index("35.0") < table.index("40.0") < table.index("45.0")
