"""Results, callbacks, overrides and sweeps, as a notebook uses them."""

import json

import jax
import numpy as np
import pytest
from bs4 import BeautifulSoup

from lightyear_jax import InputError, build, load, report, run, sweep
from lightyear_jax.config import parsing
from lightyear_jax.config.grid import Plan
from lightyear_jax.methods import FedAvg, Local
from tests.helpers import TINY, run_tiny, small_images, without_seconds

RING = {"topology.name": "ring", "method.tau": -1.0, "rounds": 2}


def test_a_results_config_and_frames_are_the_same_from_memory_and_from_its_folder(tmp_path):
    settings = RING | {"eval.details": True}
    results = [run_tiny(settings), run_tiny(settings, tmp_path), load(tmp_path)]
    for other in results[1:]:
        assert other.config == results[0].config
        assert other.diagnostics.equals(results[0].diagnostics)
        assert other.details.equals(results[0].details)
    result = results[0]
    assert result.config["method"]["tau"] == -1
    assert result.diagnostics["round"].tolist() == [1] * 5 + [2] * 5
    for row in result.diagnostics.itertuples():
        ring = sorted([(row.client - 1) % 5, (row.client + 1) % 5])
        assert sorted(row.accepted) == sorted(row.scores) == ring
    own = result.details.query("scope == 'client' and `class`.isna()")
    assert own.accuracy.tolist() == pytest.approx(result.summary["per_client"])
    shown = BeautifulSoup(result._repr_html_(), "html.parser")
    cells = {row.td.text.strip(): row("td")[1].text.strip() for row in shown("tr")}
    assert cells["The honest clients' mean accuracy"] == f"{result.summary['honest_mean']:.1%}"


def test_a_servers_diagnostics_are_those_of_its_cohort(tmp_path):
    settings = {"method.name": "fedavg", "method.clients_per_round": 2, "network.dropout": 0.4}
    frame = run_tiny(settings, tmp_path).diagnostics
    lines = list(map(json.loads, (tmp_path / "diagnostics.jsonl").read_text().splitlines()))
    assert frame.client.tolist() == [id for line in lines for id in line["cohort"]]
    assert frame[frame.absent].client.tolist() == [id for line in lines for id in line["absent"]]
    with pytest.raises(InputError, match=r"eval\.details = true"):
        _ = load(tmp_path).details


def test_a_dotted_key_overrides_the_table_before_it():
    config = {"method": {"name": "lightyear", "tau": 0.5}, "train": {"lr": 0.1}}
    found = parsing.load(config | {"method.tau": 0.9} | {"method.gamma": 0.5}).dotted_keys()
    assert (found["method.tau"], found["method.gamma"], found["train.lr"]) == (0.9, 0.5, 0.1)
    assert config["method"] == {"name": "lightyear", "tau": 0.5}
    study = {"grid": {"train.lr": [0.1]}, "variants": {"a": config}}
    changes = {"grid.train.lr": [0.2], "variants.a.method.tau": 0.9, "grid.seed": [7]}
    [cell] = Plan.of(study | changes, {}).cells()
    assert (cell.config.train.lr, cell.config.method.part.tau, cell.config.run.seed) == (
        0.2,
        0.9,
        7,
    )
    with pytest.raises(InputError, match="set twice"):  # which came last cannot be told
        parsing.load({"method.tau": 0.9} | config)


def test_a_callback_sees_each_evaluation_and_stops_the_run_cleanly(tmp_path):
    settings, seen = {"rounds": 7, "eval.every": 2}, []
    whole = run_tiny(settings, callback=lambda line: seen.append(line) or len(seen))
    assert seen == [whole.metrics[n - 1] for n in (2, 4, 6, 7)]
    stopped = run_tiny(settings, tmp_path, callback=lambda line: np.int32(line.pop("round")) == 4)
    assert (stopped.summary["status"], stopped.summary["round"]) == ("stopped", 4)
    assert stopped.summary["honest_mean"] == whole.metrics[3]["honest_mean"]
    images = small_images()["x"][:3]
    np.testing.assert_array_equal(load(tmp_path).predict(images), stopped.predict(images))
    resumed = run_tiny(settings, tmp_path, callback=print)
    assert without_seconds(resumed.metrics) == without_seconds(whole.metrics)
    assert resumed.summary == whole.summary


@pytest.mark.parametrize(("error", "round"), [(KeyError, 2), (KeyboardInterrupt, 3)])
def test_a_callback_that_raises_loses_no_round(tmp_path, error, round):
    def fail(line):
        if line["round"] == round:
            raise error

    with pytest.raises(error):
        run_tiny(out=tmp_path, callback=fail)
    seen = []
    resumed = run_tiny(out=tmp_path, callback=lambda line: seen.append(line["round"]))
    assert seen == list(range(round + 1, 4))
    assert resumed.summary == run_tiny().summary


def test_no_rounds_score_the_starting_model_and_may_be_continued(tmp_path):
    images, config = small_images(), {"method.name": "fedavg", "rounds": 0}
    result = run_tiny(config, tmp_path)
    method, federation = build(TINY | config, data=images)
    first = method.global_model(method.init(jax.random.key(0), federation))
    logits = result.model.logits(first, result.standardised(images["x_test"]))
    assert result.summary["global"] == pytest.approx(np.mean(logits.argmax(1) == images["y_test"]))
    assert (result.metrics, result.summary["status"]) == ([], "done")
    (tmp_path / "summary.json").unlink()
    assert run_tiny(config, tmp_path).summary == result.summary
    np.testing.assert_allclose(load(tmp_path).predict(images["x_test"]), logits, atol=1e-5)
    longer = config | {"rounds": 2}
    assert run_tiny(longer, tmp_path).summary == run_tiny(longer).summary


@pytest.mark.filterwarnings("ignore:Nobody attacks yet")
@pytest.mark.parametrize(
    "settings",
    [
        {"topology.name": "ring", "topology.dynamic": True, "train.schedule": "cosine"},
        {"method.name": "fedbuff", "method.clients_per_round": 2, "method.concurrency": 3},
        {"attack.name": "turncoat", "attack.clients": 1},
        {"method.name": "fedavg", "privacy.clip": 1.0, "privacy.epsilon": 1.0}
        | {"data.mean": 0.3, "data.std": 0.3},
    ],
    ids=["schedules", "clock", "attack", "privacy"],
)
def test_no_rounds_go_with_whatever_counts_them(settings):
    summary = run_tiny(settings | {"rounds": 0}).summary
    assert (summary["round"], summary.get("epsilon", 0)) == (0, 0)
    assert summary["honest_mean"] < 0.25


@pytest.mark.usefixtures("no_figures")
def test_a_sweep_takes_objects_and_keeps_the_start_apart_from_longer_runs(tmp_path):
    config = TINY | {
        "variants": {"mine": {"method.name": Local()}, "sum": {"method.name": FedAvg()}}
    }
    for rounds in ([1], np.array([0]), range(3)):
        found = sweep(config | {"grid": {"rounds": rounds}}, tmp_path, data=small_images())
    assert found.runs.status.tolist() == ["done"] * 6
    assert [len(load(folder).metrics) for folder in found.runs.folder] == [0, 2, 2] * 2
    means = found.table.query("metric == 'honest_mean' and variant == 'mine'")["mean"]
    alone = [run_tiny({"method.name": "local", "rounds": n}).summary for n in range(3)]
    assert means.tolist() == pytest.approx([one["honest_mean"] for one in alone])
    assert "<table>" in found._repr_html_()
    assert sweep(config, tmp_path, {"rounds": 2}, shard="1/2", data=small_images()) is None


@pytest.mark.parametrize(
    ("call", "words", "message"),
    [
        (lambda f, out: sweep(f, out, {"train.rl": 1}), ["sweep", "train.rl=1"], "train.lr"),
        (lambda f, out: sweep(f, out, shard=(2, 2)), ["sweep", "--shard=2/2"], "is no shard"),
        (lambda f, out: sweep(f, out, {"rounds": -1}), ["sweep", "rounds=-1"], "at least 0"),
        (lambda f, out: report(out), ["report"], "holds no sweep"),
        (lambda f, out: run(f, out, callback=3), None, "function of one argument"),
        (lambda f, out: run(f, out, callback=lambda: 0), None, "function of one argument"),
        (lambda f, out: sweep(f, None), None, "Give its path"),
        (lambda f, out: sweep([f], out), None, "Give a mapping"),
        (lambda f, out: sweep({"grid": {"method.name": [Local()]}}, out), None, "each a variant"),
        (
            lambda f, out: sweep({"grid": {"method.name": ["krum"]}}, out, method=Local()),
            None,
            "the sweep varies that key",
        ),
    ],
    ids=range(10),
)
def test_a_mistake_gets_the_commands_error_before_any_work(
    lightyear, tiny_file, tmp_path, call, words, message
):
    out = tmp_path / "out"
    with pytest.raises(InputError, match=message) as error:
        call(tiny_file, out)
    if words:
        rest = [out] if words == ["report"] else [tiny_file, *words[1:], "--out", out]
        assert lightyear(words[0], *rest)[::2] == (2, f"error: {error.value}\n")
    assert not out.exists()
