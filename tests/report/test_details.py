"""Scores by client, site and class, their pictures, comparisons, and the page that holds them."""

import csv
import json
import struct

import numpy as np
import pytest
import tomli_w
from bs4 import BeautifulSoup
from scipy import stats
from tensorboardX.proto.event_pb2 import Event

from lightyear_jax import load, run
from lightyear_jax.data.dataset import IGNORED, Dataset
from lightyear_jax.runs.evaluating import cases
from lightyear_jax.runs.evaluating.scorecard import Answers, Scorecard
from tests.helpers import discs, read_table, small_images

SITE, CLASS = "<script>alert(1)</script>", "$a_b$ & <i>"
BASE = {"rounds": 2, "compute.devices": 2, "train.lr": 0.02}


def read(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def card_of(y, outputs, clients, classes="abc", x=None):
    y, clients = np.array(y), np.array(clients)
    dataset = Dataset(x, y, tuple(classes), 0 * clients, clients, ("north", "south"))
    return Scorecard(dataset, Answers(np.arange(len(y)), np.array(outputs), clients))


def by_place(card):
    return {(row["scope"], row["site"], row["class"]): row for row in card.rows()}


def has(row, **values):
    return {key: row[key] for key in values} == pytest.approx(values)


def test_worked_scores_of_classes():
    card = card_of([0, 0, 1, 1, 1, 0], np.eye(3)[[0, 1, 1, 1, 0, 0]], [0, 0, 0, 0, 1, 1])
    rows = by_place(card)
    assert has(rows["client", "north", "b"], true=2, predicted=3, recall=1, f1=0.8)
    assert not any("iou" in row for row in rows.values())
    assert has(rows["site", "south", "b"], recall=0, precision=None)
    assert has(rows["pooled", None, "c"], true=0, recall=None, f1=None)
    assert has(rows["pooled", None, None], accuracy=4 / 6, recall=2 / 3, samples=6)
    assert has(rows["mean of clients", None, None], accuracy=5 / 8)
    assert card.confusion() == [[2, 1, 0], [1, 2, 0], [0, 0, 0]]


def test_worked_scores_of_masks():
    truth = [[[1, 1, 0, 0]], [[0, 0, 0, 0]], [[1, 0, 0, IGNORED]], [[1, 1, 1, 0]]]
    given = [[[1, 0, 0, 0]], [[0, 0, 0, 0]], [[1, 1, 1, 1]], [[1, 1, 1, 0]]]
    card = card_of(np.uint8(truth), np.uint8(given), [0, 0, 1, 1], "ab", np.zeros((4, 1, 4, 1)))
    rows = by_place(card)
    assert has(rows["site", "north", None], dice=(2 / 3 + 1) / 2)
    assert has(rows["site", "north", "b"], dice=2 / 3)
    assert has(rows["site", "south", "b"], true=4, predicted=6, dice=0.75, f1=0.8, iou=2 / 3)
    shown = cases.of(card)
    assert shown["group"].tolist() == ["site south", "site north"]
    assert shown["source"].tolist() == [["row 3", "row 2", "row 2"], ["row 0"] * 3]


def test_worked_scores_of_flags_and_quantities():
    flags = by_place(
        card_of([[True], [True], [False], [False]], [[2], [-1], [-1], [-3]], [0] * 4, "a")
    )
    assert has(flags["pooled", None, "a"], auroc=3.5 / 4, recall=0.5, precision=1)
    amounts = by_place(card_of([[1.0], [3.0], [5.0]], [[2.0], [3.0], [7.0]], [0, 0, 1], "a"))
    assert has(amounts["pooled", None, "a"], mae=1, rmse=(5 / 3) ** 0.5, bias=1, r2=1 - 5 / 8)
    assert has(amounts["site", "south", "a"], r2=None)


@pytest.mark.end_to_end
@pytest.mark.parametrize("path", ["cpu", "accelerator"])
def test_the_details_agree_with_the_runs_scores(tmp_path, path):
    config = {"method.name": "fedper", "model.hidden": 8, "data.clients": 5, "compute.path": path}
    config |= {"attack.name": "label_flip", "attack.clients": [1], "eval.also": ["f1"]}
    summary = run(BASE | config, tmp_path, data=small_images()).summary
    rows = [
        r for r in json.loads((tmp_path / "details.json").read_text())["scores"] if not r["class"]
    ]
    found = {row["client"]: row["accuracy"] for row in rows if row["scope"] == "client"}
    assert found == pytest.approx(
        {client: summary["per_client"][client] for client in (0, 2, 3, 4)}
    )
    *_, mean, overall = rows
    assert has(mean, accuracy=summary["honest_mean"], f1=summary["f1_honest_mean"])
    assert has(overall, accuracy=summary["global"], f1=summary["f1_global"], samples=300)


@pytest.mark.end_to_end
def test_the_report_of_a_segmentation(lightyear, tmp_path, figures):
    data = discs(36) | {"site": np.array([SITE, "b", "c"] * 12)}
    config = {"method.name": "lightyear", "model.name": "unet", "model.width": 2, "model.depth": 1}
    config = BASE | config | {"compute.devices": 1}
    summary = run(config, tmp_path, data=data).summary
    assert not (tmp_path / "cases.npz").exists()
    assert "eval.cases = true" in lightyear("report", tmp_path, "--cases")[2]
    assert run(config | {"eval.cases": True}, tmp_path, data=data).summary == summary
    assert (tmp_path / "cases.npz").stat().st_mode & 0o077 == 0
    assert lightyear("report", tmp_path, "--cases")[0] == 0
    rows = [
        row for row in read(tmp_path / "scores.csv") if row["scope"] == "site" and not row["class"]
    ]
    assert [float(row["dice"]) for row in rows] == pytest.approx(summary["per_client"], abs=1e-6)
    shown, result = np.load(tmp_path / "cases.npz"), load(tmp_path)
    for group, sources, masks in zip(
        shown["group"], shown["source"], shown["prediction"], strict=True
    ):
        images = data["x"][[int(source.split()[1]) for source in sources]]
        np.testing.assert_array_equal(masks, result.predict(images, group[5:]).argmax(-1))
    assert len(figures["cases"].axes) == 9
    [arrows] = [one for one in figures["trust"].axes[0].collections if hasattr(one, "U")]
    accepted = [json.loads(line)["accepted"] for line in (tmp_path / "diagnostics.jsonl").open()]
    assert len(arrows.U) == len(
        {(i, j) for one in accepted for i, own in enumerate(one) for j in own}
    )
    page = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert len(page("img")) == len(figures.keys() - {"overview"})
    assert all(image["src"].startswith("data:image/png") for image in page("img"))
    assert lightyear("report", tmp_path)[0] == 0
    assert not list(tmp_path.glob("figures/cases*"))
    assert (tmp_path / "report.html").read_text().count("<img") == len(page("img")) - 1


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A regression, in which a rate of 0 learns nothing."""
    from lightyear_jax import cli

    root, x = tmp_path_factory.mktemp("sweep"), np.random.default_rng(0).normal(size=(200, 3))
    np.savez(root / "data.npz", x=x, y=500 + 100 * x[:, 0])
    config = BASE | {"data.source": "data.npz", "data.clients": 2, "data.partition": "iid"}
    config |= {"model.hidden": 8, "method.name": "fedavg", "compute.devices": 1, "rounds": 4}
    variants = {"still": {"train.lr": 0.0}, SITE: {"tune": {"train.lr": [0.0, 0.05]}}}
    variants |= {CLASS: {"train.lr": 0.001}, "same": {"train.lr": 0.0}}
    (root / "s.toml").write_text(
        tomli_w.dumps(config | {"grid": {"seed": [0, 1, 2]}, "variants": variants})
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightyear_jax.reporting.figures.Figures.write", lambda *_: [])
        assert cli.main(["sweep", str(root / "s.toml"), "--out", str(root / "out")]) == 0
    return root / "out"


def finals(sweep, variant):
    rows = (r for r in read(sweep / "tidy.csv") if (r["variant"], r["chosen"]) == (variant, "True"))
    return np.array(
        [float(r["value"]) for r in rows if (r["metric"], r["round"]) == ("honest_mean", "4")]
    )


@pytest.mark.usefixtures("no_figures")
def test_less_error_is_better_and_no_percentage(lightyear, sweep):
    output = lightyear("report", sweep, "--target", 50, "--best")[1]
    assert "learning rate 0.05" in output
    assert "MAE at the round" in output
    assert f"| still | 2 | {finals(sweep, 'still').mean():.4g} ±" in read_table(sweep / "table.md")
    assert "(3; 3 never reached) |" in read_table(sweep / "table.md")


@pytest.mark.usefixtures("no_figures")
def test_paired_differences(lightyear, sweep):
    assert "no spread" in lightyear("report", sweep, "--against", "still")[1]
    *rows, same = read(sweep / "against.csv")
    assert (same["difference"], same["p"]) == ("0.0", "")
    for row in rows:
        differences = finals(sweep, row["variant"]) - finals(sweep, "still")
        mean, error = differences.mean(), differences.std(ddof=1) / 3**0.5
        found = [float(row[key]) for key in ("low", "high", "p")]
        wanted = [
            mean - 4.302653 * error,
            mean + 4.302653 * error,
            2 * stats.t.sf(abs(mean / error), 2),
        ]
        assert found == pytest.approx(wanted, rel=1e-5)
    low, high = sorted(float(row["p"]) for row in rows)
    assert sorted(float(row["p_adjusted"]) for row in rows) == pytest.approx(
        [min(2 * low, high), high]
    )
    assert "Did you mean still" in lightyear("report", sweep, "--against", "stil")[2]
    page = BeautifulSoup((sweep / "report.html").read_text(), "html.parser")
    assert {SITE, CLASS} <= {cell.text.strip() for cell in page("td")}
    assert not page(["script", "i", "link"])


@pytest.mark.usefixtures("no_figures")
def test_tensorboard_scalars(lightyear, sweep):
    for _ in range(2):
        assert lightyear("report", sweep, "--tensorboard")[0] == 0
    [file] = sweep.glob("tensorboard/0 still seed 0/*")
    content, values = file.read_bytes(), {}
    while content:  # a length, its checksum, an event, and its checksum
        [size] = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        values |= {(one.tag, event.step): one.simple_value for one in event.summary.value}
    assert values["honest_mean", 4] == pytest.approx(finals(sweep, "still")[0])
