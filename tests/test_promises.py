"""Stored runs keep opening."""

import shutil
from itertools import product

import numpy as np
import pytest

from lightyear_jax import load
from lightyear_jax.runs.storing.upgrades import FORMAT_VERSION
from tests.helpers import FIXTURES, assert_close

IMAGES = FIXTURES / "format_1" / "images.npz"


@pytest.mark.end_to_end
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("version", "name"),
    [*product(range(1, FORMAT_VERSION + 1), ["lightyear", "scaffold", "ntk_dfl"]), (2, "fedavgm")],
)
def test_a_stored_run_opens_reports_and_resumes(lightyear, tmp_path, version, name):
    stored = FIXTURES / f"format_{version}"
    out, data = shutil.copytree(stored / name, tmp_path / "run"), np.load(IMAGES)
    before = load(out)
    assert before.summary["format_version"] == version
    accuracy = np.mean(before.predict(data["x_test"]).argmax(1) == data["y_test"])
    assert accuracy == pytest.approx(before.summary["global"])
    assert f"{100 * before.summary['honest_mean']:.1f} (1)" in lightyear("report", out)[1]

    labels = lightyear("predict", out, IMAGES)[1].splitlines()[1:]
    assert np.mean([int(row.split(",")[2]) for row in labels] == data["y_test"]) == accuracy

    words = ["run", out / "config.toml", f"data.source={IMAGES}", "rounds=3"]
    words.append("compute.devices=2")  # as a default run has on two cores; the stored one had 1
    assert lightyear(*words, "--out", out)[0] == 0
    assert load(out).metrics[:2] == before.metrics
    assert lightyear(*words, "--out", tmp_path / "fresh")[0] == 0
    assert_close(load(out).models, load(tmp_path / "fresh").models, 2e-3)
