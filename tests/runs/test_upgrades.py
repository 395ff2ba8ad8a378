"""Stored runs whose settings now mean something else still open, and go on as they began."""

import shutil
import tomllib

import numpy as np
import pytest

from lightyear_jax import InputError, load, run
from lightyear_jax.runs.storing import upgrades
from tests.helpers import FIXTURES, assert_close, flat

STORED = FIXTURES / "format_1"
pytestmark = pytest.mark.end_to_end


def resumed(name, tmp_path, warning):
    """The stored run of one round, after a second."""
    out = shutil.copytree(STORED / name, tmp_path / name)
    (out / "sites.npz").symlink_to(STORED / "sites.npz")
    config = out / "config.toml"
    config.write_text(config.read_text().replace("rounds = 1", "rounds = 2", 1))
    shutil.copy(config, out / "longer.toml")
    shutil.copy(STORED / name / "config.toml", config)
    with pytest.warns(UserWarning, match=warning):
        result = run(out / "longer.toml", out)
    assert result.metrics[:1] == load(STORED / name).metrics
    assert_close(flat(result.models), np.load(STORED / "second_rounds.npz")[name], 1e-4)
    return result


def test_frozen_statistics_that_followed_the_data_go_on_doing_so(tmp_path):
    resumed("frozen", tmp_path, "frozen BatchNorm layers follow the data")


def test_a_private_run_keeps_its_splits_and_scales_and_states_no_epsilon(tmp_path):
    summary = resumed("private", tmp_path, "none holds").summary
    assert summary["epsilon"] is None
    assert "mean and deviation" in summary["null_reasons"]["epsilon"]
    with pytest.raises(InputError, match="exposed outright"):
        run(tmp_path / "private" / "longer.toml")


def test_a_schedule_over_the_total_may_still_be_lengthened(tmp_path):
    resumed("balance", tmp_path, "ran as part of 1")


def test_a_stored_target_is_named_by_its_label():
    identity = {"attack.name": "class_drop", "attack.target": 1}
    stored = {"format_version": 1, "identity": identity, "classes": ["1", "2", "3"]}
    assert upgrades.upgraded(stored)["identity"]["attack.target"] == 2


def test_who_has_no_score_is_read_from_the_list_of_clients():
    line = {"per_client": [None, 0.5, None], "f1_per_client": [1, 1, None]}
    left_out = {"honest_mean": 1, "honest_worst": 1, "all_mean": 2, "f1_all_mean": 1}
    assert upgrades.with_left_out(line, attackers=[2]) == line | {"left_out": left_out}


@pytest.mark.usefixtures("no_figures")
def test_a_stored_guard_goes_on_without_the_checks_that_came_later(lightyear, tmp_path):
    stored = FIXTURES / "format_3"
    out = shutil.copytree(stored / "guards", tmp_path / "sweep")
    runs, wanted = sorted((out / "runs").iterdir()), np.load(stored / "fourth_rounds.npz")
    status, _, errors = lightyear("sweep", stored / "guards.toml", "rounds=3", "--out", out)
    assert (status, "no leash" in " ".join(errors.split())) == (0, True)
    assert sorted((out / "runs").iterdir()) == runs
    for folder in runs:
        config = tomllib.loads((stored / "guards/runs" / folder.name / "config.toml").read_text())
        config["data"]["source"], config["rounds"] = STORED / "images.npz", 4
        with pytest.warns(UserWarning, match="no leash"):
            assert_close(flat(run(config, folder).models), wanted[config["method"]["name"]], 1e-4)
        with pytest.raises(InputError, match=r"method\.leash: False -> True"):
            run(config | {"method": config["method"] | {"leash": True}}, folder)
        assert np.abs(flat(run(config).models) - wanted[config["method"]["name"]]).max() > 0.01
