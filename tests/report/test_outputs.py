"""A report is whole and current, and says whom a mean leaves out."""

import csv
import os
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import COMMAND, run_tiny, small_images

SWEEP = """rounds = 1
data = { source = "images.npz", clients = 3, samples_per_client = 30 }
model.hidden = 4
compute.devices = 1
grid.seed = [0, 1]
variants.alone.method.name = "local"
variants.server.method.name = "fedavg"
"""


@pytest.mark.usefixtures("no_figures")
def test_every_output_says_how_many_clients_a_mean_leaves_out(lightyear, tmp_path):
    site = np.arange(120) % 3
    y = (np.arange(120) % 2) * (site > 0)  # the first site has one class, and so no AUROC
    np.savez(tmp_path / "data.npz", x=small_images()["x"][:120], y=y, site=site)
    words = [f"data.source={tmp_path / 'data.npz'}", "rounds=1", "model.hidden=4"]
    words += ["method.name=local", "eval.metric=auroc", "compute.devices=1"]
    assert "% (1 client unscored)" in lightyear("run", *words, "--out", tmp_path / "run")[1]
    assert "(1; 1 client unscored)" in lightyear("report", tmp_path / "run")[1]
    rows = csv.DictReader((tmp_path / "run" / "table.csv").read_text().splitlines())
    assert {row["clients_unscored"] for row in rows} == {"1"}


def test_a_sample_without_a_score_leaves_its_client_without_one():
    def patchy(logits, labels):
        return jnp.where(labels == 0, jnp.nan, 1.0)

    halves = {"data.partition": lambda y, *_: [np.flatnonzero(y < 5), np.flatnonzero(y >= 5)]}
    settings = {"eval.also": [patchy], "rounds": 1, "data.clients": 2, "method.name": "local"}
    summary = run_tiny(settings | halves).summary
    assert summary["patchy_per_client"] == [None, 1]
    means = ("honest_mean", "honest_worst", "all_mean", "validation_mean")
    assert summary["left_out"] == {f"patchy_{mean}": 1 for mean in means}


@pytest.mark.end_to_end
def test_a_closed_pipe_stops_no_command(tiny_file, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    out = tmp_path / "run"
    for words in (["run", tiny_file, "train.momentum=0.5", "--out", out], ["report", out]):
        subprocess.run([*COMMAND, *words], stdout=writer, stderr=writer, check=True, timeout=300)
    assert (out / "report.html").exists()


@pytest.mark.end_to_end
@pytest.mark.usefixtures("no_figures", "tiny_file")
def test_a_second_sweep_leaves_nothing_of_the_first_report(lightyear, tmp_path):
    file, out = tmp_path / "sweep.toml", tmp_path / "out"
    file.write_text(SWEEP + 'variants.krum.method.name = "krum"')
    assert lightyear("sweep", file, "--out", out)[0] == 1
    assert lightyear("report", out, "--against", "alone", "--tensorboard")[0] == 0
    assert lightyear("report", out, "--against", "nobody")[0] == 2, "and it removes nothing"
    first = {path.name for path in out.iterdir()}
    file.write_text(SWEEP + "eval.details = false")
    assert lightyear("sweep", file, "seed=2", "--out", out)[0] == 0
    gone = first - {path.name for path in out.iterdir()}
    assert gone == {"against.csv", "scores.csv", "problems", "tensorboard"}
