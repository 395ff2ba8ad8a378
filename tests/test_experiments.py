"""The files in experiments/, and the results that they promise on real data."""

import csv
import runpy

import jax
import pytest

from lightyear_jax import load
from lightyear_jax.config import grid, parsing
from tests.helpers import ROOT, run_tiny

EXPERIMENTS = ROOT / "experiments"
FILES = sorted(str(path.relative_to(EXPERIMENTS)) for path in EXPERIMENTS.rglob("*.toml"))


def configs_of(file, overrides):
    path = EXPERIMENTS / file
    if grid.is_sweep(path):
        return [cell.config for cell in grid.Plan.of(path, overrides).cells()]
    return [parsing.load(path, overrides)]


@pytest.mark.end_to_end
@pytest.mark.parametrize("file", FILES)
def test_every_file_validates(file):
    assert configs_of(file, {"seed": 0})


@pytest.mark.end_to_end
def test_the_privacy_study(tmp_path, figures):
    study = runpy.run_path(EXPERIMENTS / "ntk_dfl" / "privacy.py")
    study["SETTING"]["data"]["samples_per_client"] = 4
    with jax.numpy_rank_promotion("allow"):
        scores = study["main"](tmp_path, seed=0)
    assert scores["uncompressed"] > 80
    assert scores["projection 200"] < scores["projection 200, with a prior"] < 40
    shown = {ax.get_ylabel(): ax.images[0].get_array() for ax in figures["privacy"].axes}
    original = shown.pop("original")
    assert original.shape == (28, 4 * 28)
    assert list(shown) == [f"{name}\n{score:.1f} dB" for name, score in scores.items()]
    for strip, score in zip(shown.values(), scores.values(), strict=True):
        images = (one.reshape(28, 4, 28).swapaxes(0, 1).reshape(4, -1) for one in (strip, original))
        assert study["psnr"](*images) == pytest.approx(score)


@pytest.mark.end_to_end
def test_the_picture_of_scores(tmp_path, figures, monkeypatch):
    run_tiny({"attack.name": "random", "attack.clients": 2}, tmp_path / "run")
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "scores.png"), str(tmp_path / "run")])
    runpy.run_path(EXPERIMENTS / "lightyear" / "scores.py")
    honest, attacking = (dots.get_offsets()[:, 1] for dots in figures["scores"].axes[0].collections)
    assert len(honest) == len(attacking) == 3 * 3 * 2
    assert honest.mean() > attacking.mean()


@pytest.mark.end_to_end
@pytest.mark.parametrize(("file", "clients"), [("pneumonia", 8), ("digits_by_writer", 297)])
def test_real_images_run_from_one_command(lightyear, real_data, tmp_path, file, clients):
    words = [f"data.source={real_data / file}.npz", "method.name=fedavg", "model.hidden=16"]
    words += ["rounds=10", "eval.every=10", "train.lr=0.01", "compute.devices=1"]
    assert lightyear("run", *words, "--out", tmp_path)[0] == 0
    summary = load(tmp_path).summary
    assert len(summary["per_client"]) == clients
    assert summary["honest_mean"] > 0.6


def means(lightyear, out, file, *words):
    assert lightyear("sweep", EXPERIMENTS / file, *words, "--out", out)[0] == 0
    with (out / "table.csv").open() as table:
        rows = [row for row in csv.DictReader(table) if row["metric"] == "honest_mean"]
    return {row["variant"]: float(row["mean"]) for row in rows}


@pytest.mark.slow
def test_the_demo(lightyear, tmp_path):
    found = means(lightyear, tmp_path, "demo.toml", "compute.devices=1")
    assert found["lightyear_guarded"] > max(found["oracle"] - 0.01, found["local"] + 0.02)
    assert found["dfedavg"] < found["local"]


@pytest.mark.slow
def test_nuclei(lightyear, real_data, tmp_path):
    words = [f"data.source={real_data / 'nuclei.npz'}", "compute.devices=2"]
    found = means(lightyear, tmp_path, "lightyear/small_segmentation.toml", *words)
    assert found["lightyear_guarded"] >= max(0.75, found["oracle"] - 0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("full_fashion_mnist")
@pytest.mark.parametrize(("file", "rounds"), [("accelerated", 7), ("paper", 24)])
def test_ntk_dfl_reaches_85_percent(lightyear, real_data, tmp_path, file, rounds):
    words = [f"data.partition={real_data}/fashion_mnist_300_alpha0.1.json", f"rounds={rounds}"]
    config = EXPERIMENTS / "ntk_dfl" / f"{file}.toml"
    assert lightyear("run", config, *words, "compute.devices=2", "--out", tmp_path)[0] == 0
    assert max(line["global"] for line in load(tmp_path).metrics) >= 0.85
