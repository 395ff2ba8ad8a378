"""No run is lost."""

import json
import os
import shutil
import signal
import time
import warnings

import numpy as np
import pytest

from lightyear_jax import InputError, load
from lightyear_jax.methods import PeerRule, option
from lightyear_jax.runs.storing.folder import RunFolder
from tests.helpers import (
    assert_close,
    finish,
    flat,
    read_lines,
    run_tiny,
    small_images,
    start,
    without_seconds,
)

SAVING = {"checkpoint.every": 1}


def assert_same(folder, unbroken):
    found = load(folder)
    assert without_seconds(read_lines(folder / "metrics.jsonl")) == without_seconds(
        unbroken.metrics
    )
    assert [line["round"] for line in read_lines(folder / "diagnostics.jsonl")] == [
        line["round"] for line in unbroken.metrics
    ]
    assert found.summary == unbroken.summary
    assert (flat(found.models) == flat(unbroken.models)).all()


@pytest.mark.end_to_end
def test_killed_before_any_step_of_writing(tmp_path, monkeypatch):
    """The folder is copied as it stands before each rename and each sync, and each copy resumed."""
    folder, moments = tmp_path / "run", {}

    def copying(operation):
        def wrapped(*arguments, **options):
            files = frozenset((path, path.stat().st_size) for path in folder.rglob("*"))
            if files not in moments:
                moments[files] = shutil.copytree(folder, tmp_path / str(len(moments)))
            return operation(*arguments, **options)

        return wrapped

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "fsync", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        unbroken = run_tiny(SAVING, folder)
    assert len(moments) > 15
    for moment in moments.values():
        if (moment / "metrics.jsonl").exists():
            with (moment / "metrics.jsonl").open("a") as file:
                file.write('{"round": 9, "seco')
        run_tiny(SAVING, moment)
        assert_same(moment, unbroken)


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGKILL, -9),
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow),
    ],
)
def test_a_signalled_process_resumes_exactly(lightyear, tiny_file, tmp_path, number, status):
    out, every = tmp_path / "run", 1 if number == signal.SIGKILL else 10_000
    words = ["run", tiny_file, "--out", out, f"checkpoint.every={every}"]
    process = start(*words, "rounds=10000")
    while len(RunFolder(out).metrics) < 3 and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    second, _, errors = lightyear(*words, "rounds=10000")
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    assert "Traceback" not in finish(process, status)
    assert second == 2
    assert "Another process" in errors

    done = RunFolder(out).metrics
    assert number == signal.SIGKILL or (out / "checkpoints" / str(len(done))).is_dir()
    assert lightyear(*words, f"rounds={len(done) + 2}")[0] == 0
    assert load(out).metrics[:2] == done[:2]
    assert_same(out, run_tiny({"rounds": len(done) + 2}))


@pytest.mark.end_to_end
def test_a_full_disk_leaves_the_last_checkpoint_usable(lightyear, tiny_file, tmp_path):
    small_files = ["bash", "-c", 'ulimit -f 20 && exec "$@"', "bash"]
    words = ["run", tiny_file, "--out", tmp_path / "run"]
    lightyear(*words, "rounds=2")
    first = RunFolder(tmp_path / "run").metrics
    cacheless = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1000"}
    output = finish(start(*words, environment=cacheless, wrapper=small_files), status=1)
    assert "Free some space" in output
    assert "Traceback" not in output
    assert lightyear(*words)[0] == 0
    assert load(tmp_path / "run").metrics[:2] == first
    assert_same(tmp_path / "run", run_tiny())


@pytest.mark.parametrize("damage", ["flipped bit", "missing file", "empty index"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, damage):
    first = run_tiny(SAVING, tmp_path)
    files = [path for path in (tmp_path / "checkpoints" / "3").rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    match damage:
        case "flipped bit":
            largest.write_bytes(content)
        case "missing file":
            largest.unlink()
        case "empty index":
            (tmp_path / "checkpoints" / "3" / "index.json").write_text("")
    with pytest.warns(UserWarning, match="3 is damaged"):
        assert run_tiny({"rounds": 4}, tmp_path).metrics[:2] == first.metrics[:2]
    assert_same(tmp_path, run_tiny({"rounds": 4}))


@pytest.mark.end_to_end
def test_resuming_on_other_device_counts(tmp_path):
    first = run_tiny({"rounds": 1, "compute.devices": 4}, tmp_path)
    run_tiny({"rounds": 2, "compute.devices": 1}, tmp_path)
    last = run_tiny({"rounds": 3, "compute.devices": 2}, tmp_path)
    assert last.metrics[0] == first.metrics[0]
    assert_close(last.models, run_tiny().models, 1e-4)


class Fading(PeerRule):
    reads_total: bool = option(True, "whether it fades over the whole run")

    def weigh(self, peer, scores):
        return peer.metropolis_weights() * (
            1 - peer.round / (peer.rounds if self.reads_total else 9)
        )


@pytest.mark.parametrize("method", ["balance", Fading])
def test_rounds_that_depended_on_the_total_are_not_continued(tmp_path, method):
    run_tiny({"rounds": 1}, tmp_path, method=method)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="depends on the total number of rounds"):
        run_tiny({"rounds": 2}, tmp_path, method=method)
    assert contents(tmp_path) == before


@pytest.mark.end_to_end
@pytest.mark.parametrize("compute", [{}, {"compute.path": "accelerator", "compute.devices": 2}])
def test_an_own_rule_that_ignores_the_total_is_continued(tmp_path, compute):
    for rounds in (1, 2):
        result = run_tiny(compute | {"rounds": rounds}, tmp_path, method=Fading(reads_total=False))
    assert len(result.metrics) == 2


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_run_is_refused_with_the_difference_and_loses_nothing(tmp_path):
    run_tiny({}, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"method\.tau: 0\.6 -> 0\.7\n  seed: 0 -> 1"):
        run_tiny({"method.tau": 0.7, "seed": 1}, tmp_path)
    with pytest.raises(InputError, match=r"data\.source: data \w+ -> data \w+"):
        run_tiny({}, tmp_path, data=small_images() | {"y": np.roll(small_images()["y"], 1)})
    with pytest.raises(InputError, match="holds 3 rounds already"):
        run_tiny({"rounds": 2}, tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        run_tiny({}, tmp_path)
    assert contents(tmp_path) == {tmp_path / "config.toml": b"mine"}


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.* Upgrade"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore:.* is damaged")
@pytest.mark.parametrize("name", ["metrics.jsonl", "summary.json", "config.toml"])
def test_a_cut_record_misleads_nobody_and_the_same_command_mends_it(lightyear, tmp_path, name):
    whole = run_tiny(out=tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: content.index(b"\n", len(content) // 2)])
    told = pytest.raises((InputError, UserWarning), match=r"cut short|damaged")
    with told, warnings.catch_warnings(action="error"):
        _ = load(tmp_path).models
    if name == "metrics.jsonl":
        assert "1 missing" in lightyear("report", tmp_path)[1]
    run_tiny(out=tmp_path)
    assert load(tmp_path).summary == whole.summary
    assert without_seconds(load(tmp_path).metrics) == without_seconds(whole.metrics)
    assert (flat(load(tmp_path).models) == flat(whole.models)).all()
