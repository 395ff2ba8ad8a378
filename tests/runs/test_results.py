"""What a run writes, and what it says when a score does not exist."""

import json
import re
import tomllib

import numpy as np
import pytest

from lightyear_jax import InputError, build, load
from tests.helpers import TINY, flat, read_lines, run_tiny, small_images, without_seconds

ATTACKED = {"attack.name": "sign_flip", "attack.clients": [1, 3], "eval.every": 2}


def test_the_folder_holds_the_documented_records(lightyear, tiny_file, tmp_path):
    words = [f"{key}={value}" for key, value in ATTACKED.items()]
    status, output, _ = lightyear("run", tiny_file, *words, "--out", tmp_path / "a")
    assert status == 0
    assert "Done at round 3" in output
    summary = json.loads((tmp_path / "a" / "summary.json").read_text())
    scores = np.array(summary["per_client"])
    assert (summary["format_version"], summary["status"], summary["metric"]) == (
        4,
        "done",
        "accuracy",
    )
    assert (summary["attackers"], summary["client_sizes"]) == ([1, 3], [160] * 5)
    assert summary["honest_mean"] == pytest.approx(scores[[0, 2, 4]].mean())
    assert summary["honest_worst"] == scores[[0, 2, 4]].min()
    assert summary["all_mean"] == pytest.approx(scores.mean())
    lines = read_lines(tmp_path / "a" / "metrics.jsonl")
    assert [(line["round"], "global" in line) for line in lines] == [
        (1, False),
        (2, True),
        (3, True),
    ]
    assert {line["bytes_sent"] for line in lines} == {5 * 4 * (50 * 16 + 17 * 10) * 4}

    resolved = tmp_path / "a" / "config.toml"
    assert tomllib.loads(resolved.read_text())["method"]["tau"] == 0.6
    assert lightyear("run", resolved, "--out", tmp_path / "b")[0] == 0
    assert without_seconds(load(tmp_path / "b").metrics) == without_seconds(lines)


@pytest.mark.parametrize("name", ["lightyear", "fedavg", "ditto"])
def test_reloaded_models_reproduce_the_summary(tmp_path, name):
    settings = ATTACKED | {"method.name": name}
    result = run_tiny(settings, tmp_path)
    loaded, data = load(tmp_path), small_images()
    assert (loaded.summary, loaded.metrics) == (result.summary, result.metrics)
    assert (flat(loaded.models) == flat(result.models)).all()

    def accuracy(x, y, client=None):
        return pytest.approx(np.mean(loaded.predict(x, client).argmax(1) == np.asarray(y)))

    test = build(TINY | settings, data=data)[1].test
    assert result.summary["global"] == accuracy(data["x_test"], data["y_test"])
    for client, size in enumerate(test.size):
        own = accuracy(test.x[client, :size], test.y[client, :size], client)
        assert result.summary["per_client"][client] == own
    with pytest.raises(InputError, match="no client 5"):
        loaded.predict(data["x_test"], 5)


def test_clients_with_one_class_or_hardly_any_samples():
    x, y = small_images()["x"], small_images()["y"]
    rows = np.concatenate([np.flatnonzero(y == 3)[:40], np.arange(500, 601), [0, 1, 2, 3, 4]])
    data = {"x": x[rows], "y": y[rows], "site": np.repeat([0, 1, 2, 3], [40, 100, 1, 5])}
    with pytest.warns(UserWarning, match="2 of 4 clients have fewer than 3 validation samples"):
        summary = run_tiny(
            {"method.name": "lightyear_guarded", "eval.also": ["auroc"]}, data=data
        ).summary
    assert summary["status"] == "done"
    assert [score is None for score in summary["per_client"]] == [False, False, True, False]
    assert [score is None for score in summary["auroc_per_client"]][:3] == [True, False, True]
    assert summary["global"] is None
    reasons = summary["null_reasons"]
    assert "test split is empty" in reasons["per_client"]
    assert "two classes" in reasons["auroc_per_client"]
    assert "no test set" in reasons["global"]


def test_a_diverged_run_ends_with_status_0(lightyear, tiny_file, tmp_path):
    words = ["method.name=dfedavg", "attack.name=nan", "attack.clients=1"]
    status, output, _ = lightyear("run", tiny_file, *words, "--out", tmp_path / "run")
    assert status == 0
    assert "Diverged" in output


def test_check_estimates_the_disk(lightyear, tiny_file, tmp_path):
    words = [tiny_file, "model.hidden=256", "checkpoint.every=1"]
    status, output, _ = lightyear("check", *words)
    assert status == 0
    assert "Peak memory" in output
    lightyear("run", *words, "--out", tmp_path / "run")
    used = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert float(re.search(r"Disk: .* ([\d.]+) MB", output)[1]) == pytest.approx(
        used / 1e6, rel=0.3
    )


def test_list_names_everything(lightyear):
    status, output, _ = lightyear("list")
    assert status == 0
    for name in ("fedvg", "method.tau = 0.6", "class_drop", "transunet", "tfds:NAME", "train.lr"):
        assert name in output
