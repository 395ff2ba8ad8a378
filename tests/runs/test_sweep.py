import csv
import os
import statistics
import weakref

import pytest

from lightyear_jax import build, load
from lightyear_jax.config import dotted, grid
from lightyear_jax.host import machine
from lightyear_jax.reporting import results
from lightyear_jax.runs.placing import compiled
from tests.helpers import TINY, finish, small_images, start, traced_once

SWEEP = """
[grid]
seed = [0, 1]
"train.lr" = [0.001, 0.01]

[variants.tuned]
tune = { "method.tau" = [0.5, 1.0] }

[variants.fixed]
"method.tau" = 0.5
"""
RULE = """
from lightyear_jax.methods import PeerRule

class Mine(PeerRule):
    def weigh(self, peer, scores):
        return peer.present * 0.1
"""


@pytest.fixture
def sweep_file(tiny_file):
    def write(tables):
        path = tiny_file.with_name("sweep.toml")
        path.write_text(tiny_file.read_text() + tables)
        return path

    return write


def table(folder):
    with (folder / "table.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["metric"] == "honest_mean"]


def test_precedence_is_base_variant_grid_command_line(sweep_file):
    path = sweep_file(
        "[grid]\nseed = [4]\n'train.lr' = [0.3]\n[variants.a]\nrounds = 7\nseed = 1\n"
    )
    (cell,) = grid.Plan.of(path, {"train.lr": 0.9}).cells()
    assert (cell.config.run.rounds, cell.config.run.seed, cell.config.train.lr) == (7, 4, 0.9)


def test_a_quoted_key_on_the_command_line(sweep_file):
    overrides = dotted.parse_overrides(['grid."method.name"=["local", "fedavg"]'])
    cells = grid.Plan.of(sweep_file("[grid]\n'method.name' = ['krum']"), overrides).cells()
    assert [cell.config.method.name for cell in cells] == ["local", "fedavg"]


@pytest.mark.usefixtures("no_figures")
def test_lengths_with_schedules_of_their_own_are_runs_of_their_own(lightyear, sweep_file, tmp_path):
    file = sweep_file("[grid]\nrounds = [1, 2]")
    assert lightyear("sweep", file, "method.name=balance", "--out", tmp_path / "a")[0] == 0
    assert [len(load(run).metrics) for run in sorted(tmp_path.glob("a/runs/*"))] == [1, 2]


@pytest.mark.usefixtures("no_figures")
def test_a_sweep_compiles_once_tunes_on_validation_skips_and_extends(
    lightyear, sweep_file, tmp_path
):
    out = tmp_path / "out"
    words = ["sweep", sweep_file(SWEEP), "--out", out]
    with traced_once():
        assert lightyear(*words)[0] == 0
    assert len(list((out / "runs").iterdir())) == 8, "the fixed variant is one of the candidates"

    for row in table(out)[:2]:
        seeds = {0.5: [], 1.0: []}
        for run in results.read_runs(out)[:8]:
            if run.entry["point"]["train.lr"] == float(row["train.lr"]):
                seeds[run.entry["candidate"]["method.tau"]].append(run.summary)
        best = max(seeds, key=lambda tau: sum(s["validation_mean"] for s in seeds[tau]))
        scores = [summary["honest_mean"] for summary in seeds[best]]
        assert (float(row["method.tau"]), row["seeds"]) == (best, "2")
        assert float(row["mean"]) == pytest.approx(statistics.mean(scores))
        assert float(row["std"]) == pytest.approx(statistics.stdev(scores))

    before = {folder: load(folder).metrics for folder in (out / "runs").iterdir()}
    for rounds in (3, 4):
        assert lightyear(*words, f"rounds={rounds}")[0] == 0
        after = {folder: load(folder).metrics for folder in (out / "runs").iterdir()}
        assert {folder: lines[:3] for folder, lines in after.items()} == before
        assert set(map(len, after.values())) == {rounds}


@pytest.mark.usefixtures("no_figures")
def test_an_edited_rule_runs_again(lightyear, sweep_file, tmp_path):
    words = [
        "sweep",
        sweep_file("[variants.a]\n'method.name' = 'rule.py:Mine'"),
        "--out",
        tmp_path / "out",
    ]
    means = []
    for source in (RULE, RULE.replace("0.1", "-3.0")):
        (tmp_path / "rule.py").write_text(source)
        assert lightyear(*words)[0] == 0
        means.append(table(tmp_path / "out")[0]["mean"])
    assert means[0] != means[1]


@pytest.mark.usefixtures("no_figures")
def test_problems_are_counted_and_stop_nothing(lightyear, sweep_file, tmp_path):
    (tmp_path / "rule.py").write_text(RULE.replace("peer.present", "peer.presnt"))
    path = sweep_file("""
        [grid]
        seed = [0, 1]
        [variants]
        krum = { "method.name" = "krum", "method.f" = 2 }
        broken = { "method.name" = "rule.py:Mine" }
        nan = { "method.name" = "dfedavg", "attack.name" = "nan", "attack.clients" = 1 }
        sound = {}
    """)
    status, output, errors = lightyear("sweep", path, "--out", tmp_path / "out", "--shard", "0/2")
    assert status == 1
    assert "rule.py:6: AttributeError" in errors
    assert "4 runs remain" in output
    lightyear("report", tmp_path / "out")
    keys = ("seeds", "diverged", "refused", "missing")
    counts = ["".join(row[key] for key in keys) for row in table(tmp_path / "out")]
    assert counts == ["0011", "0011", "0101", "1001"]


@pytest.mark.usefixtures("no_figures")
@pytest.mark.slow
def test_two_shards_at_once_give_the_table_of_one_process(lightyear, sweep_file, tmp_path):
    words = ["sweep", sweep_file(SWEEP), "--out"]
    lightyear(*words, tmp_path / "one")
    for shard in [start(*words, tmp_path / "two", "--shard", f"{n}/2") for n in (0, 1)]:
        finish(shard)
    lightyear("report", tmp_path / "two")
    assert (tmp_path / "two" / "table.csv").read_text() == (
        tmp_path / "one" / "table.csv"
    ).read_text()


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(("shard", "wanted"), [("0/1", None), ("0/2", "false")])
def test_shards_leave_a_gpus_memory_to_each_other(
    lightyear, sweep_file, tmp_path, monkeypatch, shard, wanted
):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
    lightyear(
        "sweep", sweep_file("[grid]\nseed = [0]"), "--out", tmp_path / "out", "--shard", shard
    )
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == wanted


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ("[grid]\nseed = 3", "Give a list"),
        ("[grid]\nseed = [1, 1]", "repeats a value"),
        ("[grid]\n'train.rl' = [1]", "Did you mean train.lr"),
        ("[variants.a]\n'method.mu' = 1", "In variant a: Unknown key method.mu"),
        ("[tune]\nseed = [1, 2]", "cannot be tuned"),
        (f"[grid]\nseed = {list(range(400))}\nrounds = {list(range(1, 401))}", "160,000 runs"),
    ],
    ids=range(6),
)
def test_bad_sweeps_are_refused_whole(lightyear, sweep_file, tmp_path, tables, message):
    status, _, errors = lightyear("sweep", sweep_file(tables), "--out", tmp_path / "out")
    assert status == 2
    assert message in errors
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_earlier_runs_programs_go_when_memory_regions_run_short(monkeypatch, share):
    assert 0 <= machine.mapped_share() < 1
    programs = compiled.Programs(*build(TINY, data=small_images()), seed=0)
    held = weakref.ref(programs._compiled(lambda x: x, (programs._seed,), None))
    monkeypatch.setattr(machine, "mapped_share", lambda: share)
    compiled.Programs(programs.method, programs.federation, seed=1)
    assert (held() is None) == (share > 1 / 3)
