"""A report tells a reader who has nothing else what was run, and what can be concluded."""

import json
import shlex
import shutil
import subprocess
import tomllib

import numpy as np
import pytest
import tomli_w
from bs4 import BeautifulSoup
from scipy import stats

from lightyear_jax import report, sweep
from lightyear_jax.config.grid import Plan
from lightyear_jax.reporting import significance
from lightyear_jax.reporting.tables import Table
from tests.helpers import FIXTURES, small_images

SITES = ["<b>Oslo", "Porto", "Quito"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Its label `fedavg` hides that the row trains alone, and `alone` that it does not."""
    root, images = tmp_path_factory.mktemp("private_place"), small_images()
    site = np.repeat([*SITES, "Riga"], [100, 200, 300, 150])
    np.savez(root / "scans.npz", x=images["x"][:750], y=images["y"][:750], site=site)
    config = {"rounds": 8, "model.hidden": 8, "compute.devices": 1, "eval.also": ["f1"]}
    config |= {"data": {"source": "scans.npz", "hold_out_sites": "Riga"}, "train.lr": 0.02}
    variants = {
        "fedavg": {"method.name": "local"},
        "alone": {"method.name": "fedavg", "tune": {"train.lr": [0.0, 0.03]}},
        "start": {"method.name": "fedavg", "rounds": 0},
    }
    (root / "s.toml").write_text(tomli_w.dumps(config | {"variants": variants}))
    return sweep(root / "s.toml", root / "out", {"grid.seed": [0, 1, 2]})


def tables_of(path):
    """The rows of each table, by its caption."""
    page = BeautifulSoup(path.read_text(), "html.parser")
    return {
        one.figcaption.text: [
            [cell.text.strip() for cell in row(["th", "td"])] for row in one("tr")
        ]
        for one in page("figure")
        if one.table
    }


def table_with(path, words):
    return next(rows for caption, rows in tables_of(path).items() if words in caption)


def per_client(study, variant, key="per_client"):
    folders = study.runs.query("variant == @variant and chosen").folder
    return np.array([json.loads((one / "summary.json").read_text())[key] for one in folders])


def test_it_opens_with_the_setup(study):
    setup = dict(next(iter(tables_of(study.page).values())))
    wanted = {
        "Data": "Source: scans.npz. The task is classification, with 10 classes",
        "Clients": "3 sites (<b>Oslo, Porto and Quito), with 100 to 300 samples",
        "Split": "300 training, 120 validation and 180 test samples",
        "Model": f"It has {49 * 8 + 8 + 8 * 10 + 10} parameters",
        "Training": "Rounds: 8 or 0, by row",
        "Attack": "none",
        "Seeds": "3 seeds: 0, 1 and 2",
        "Tuning": "Tried for alone: learning rate 0 or 0.03",
        "Version": "lightyear_jax 0.1.0",
    }
    assert not {topic: text for topic, text in wanted.items() if text not in setup[topic]}
    assert table_with(study.page, "samples at each site")[1:] == [
        ["<b>Oslo", "50", "20", "30", "100"],
        ["Porto", "100", "40", "60", "200"],
        ["Quito", "150", "60", "90", "300"],
        ["Riga (held out)", "–", "–", "150", "150"],
    ]
    for file in ("report.html", "table.md", "table.tex"):
        assert "private" not in (study.page.parent / file).read_text()


def test_a_label_cannot_hide_its_method(study):
    assert table_with(study.page, "between the rows")[1:] == [
        ["fedavg", "local", "rounds 8; learning rate 0.02"],
        ["alone", "fedavg", "rounds 8; learning rate tuned"],
        ["start", "fedavg", "rounds 0; learning rate 0.02"],
    ]
    assert "ran the method" in str(study)


@pytest.mark.usefixtures("no_figures")
def test_its_commands_repeat_it(study, lightyear, tmp_path, monkeypatch):
    commands, config = (
        pre.text for pre in BeautifulSoup(study.page.read_text(), "html.parser")("pre")
    )
    monkeypatch.chdir(tmp_path)
    shutil.copy(study.page.parents[1] / "scans.npz", ".")
    (tmp_path / "as_run.toml").write_text(config)
    for line in commands.splitlines():
        assert lightyear(*shlex.split(line)[1:])[0] == 0
    assert (tmp_path / "again/table.csv").read_text() == study.page.with_name(
        "table.csv"
    ).read_text()


def test_the_stored_file_has_the_overrides_and_may_lie_anywhere(tmp_path):
    config = {"train.lr": 0.1, "data.source": "a.npz", "tune": {"train.epochs": [1, 2]}}
    config["grid"] = {"rounds": [1, 2], "data": [{"source": "b.npz", "alpha": 1.0}, {"size": 4}]}
    config["variants"] = {"a": {"train.lr": 0.2}, "b": {"train.epochs": 3}}
    (tmp_path / "s.toml").write_text(tomli_w.dumps(config))
    plan = Plan.of(tmp_path / "s.toml", {"rounds": 5, "train.lr": 0.3, "data.alpha": 2.0})
    again = Plan.of(tomllib.loads(tomli_w.dumps(plan.tables())), {})
    first, second = ([cell.config.dotted_keys() for cell in one.cells()] for one in (plan, again))
    assert first == second
    assert {one["data.source"] for one in second} == {str(tmp_path / f"{n}.npz") for n in "ab"}


def test_each_metric_has_its_worst_site_and_its_held_out_scores(study):
    for name, prefix in {"accuracy": "", "F1": "f1_"}.items():
        header, row, *_ = table_with(study.page, f"Test {name} (%)")
        cells = dict(zip(header, row, strict=True))
        own = per_client(study, "fedavg", f"{prefix}per_client")
        held = per_client(study, "fedavg", f"{prefix}held_out_by_client")
        for column, values in {
            "mean": own.mean(1),
            "worst site": own.min(1),
            "held out, worst": held.min(1),
        }.items():
            assert (
                cells[column] == f"{100 * values.mean():.1f} ± {100 * values.std(ddof=1):.1f} (3)"
            )
        assert cells["clients"] == "3"
    assert {"f1_honest_mean", "held_out_mean"} <= set(study.table.metric)
    for file in ("table.md", "scores.csv"):
        assert "iou" not in study.page.with_name(file).read_text().lower()


def test_who_gains_and_who_loses(study):
    _, *rows = table_with(study.page, "over training alone, which is the row fedavg")
    assert [row[0] for row in rows] == ["alone", "start"]
    for variant, mean, *sides in rows:
        gains = 100 * (per_client(study, variant) - per_client(study, "fedavg")).mean(0)
        assert mean.replace("−", "-").startswith(f"{gains.mean():+.1f} ± ")
        for site, gain in zip(SITES, gains, strict=True):
            assert f"{site} {gain:+.1f}".replace("-", "−") in sides[int(gain < 0)]


def test_bold_is_the_best_and_what_cannot_be_told_from_it(study):
    means = {name: per_client(study, name).mean(1) for name in ("fedavg", "alone", "start")}
    top = max(means, key=lambda name: means[name].mean())
    level = {
        n for n, own in means.items() if n == top or stats.ttest_rel(own, means[top])[1] >= 0.05
    }
    page = BeautifulSoup(study.page.read_text(), "html.parser")
    table = next(one for one in page("figure") if "Test accuracy" in one.figcaption.text)
    cells = {row.td.text.strip(): row("td")[2] for row in table.tbody("tr")}
    assert {name for name, cell in cells.items() if cell.b} == level != means.keys()
    assert [name for name, cell in cells.items() if cell.em] == [top]


def test_worked_ties():
    seeds = {"best": [9, 8, 7], "close": [8, 9, 6], "steady": [8.9, 7.9, 6.9], "one": [1], "no": []}
    merits = {name: dict(enumerate(own)) for name, own in seeds.items()}
    assert significance.best_of(merits) == ["best", "close", "one"]
    assert significance.best_of({"a": {0: 1}, "b": {0: 2}}) == ["b"]
    assert significance.best_of({"a": {0: 1}}) == []


def test_every_figure_has_a_caption(study):
    page = BeautifulSoup(study.page.read_text(), "html.parser")
    captions = [image.find_parent("figure").figcaption.text for image in page("img")]
    assert "mean accuracy (%) after each round" in captions[0]
    assert "3 seeds of 3 clients" in captions[0]
    listed = (study.page.parent / "figures" / "captions.md").read_text()
    stems = [file.stem for file in study.files if file.suffix == ".png"]
    assert len(stems) == len(captions) == len(set(captions))
    assert all(f"`{stem}`: " in listed for stem in stems)


def test_many_rows_and_panels(tmp_path, figures):
    cells = []
    for row, column in np.ndindex(15, 13):
        (run := tmp_path / "runs" / f"{row}-{column}").mkdir(parents=True)
        line = {"format_version": 1, "round": 1, "bytes_sent": None, "per_client": [0]}
        line |= {"honest_mean": (row + 5 * column) / 100, "metric": "accuracy", "attackers": []}
        for name in ("metrics.jsonl", "summary.json"):
            (run / name).write_text(json.dumps(line))
        about = {"variant": f"row {row}", "point": {"data.alpha": column}, "seed": 0}
        cells.append(about | {"candidate": {}, "rounds": 1, "run": run.name, "refusal": None})
    (tmp_path / "sweep.json").write_text(json.dumps({"format_version": 1, "cells": cells}))
    report(tmp_path)
    [(low, high)] = {ax.get_ylim() for name in ("curves", "curves-2") for ax in figures[name].axes}
    assert low < 0 < 74 < high
    named = [text.get_text() for text in figures["curves"].legends[0].get_texts()]
    assert named == [*(f"row {row}" for row in range(14, 7, -1)), "the other 8"]


def test_a_wide_table_is_cut_into_pieces_that_fit():
    table = Table("", ["name", *"abcde"], [["row", *["1234567"] * 5]], 1)
    assert [piece.header[1:] for piece in table.pieces(27)] == [["a", "b"], ["c", "d"], ["e"]]


def test_its_latex_compiles(study, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    tables = study.page.with_name("table.tex").read_text()
    (tmp_path / "a.tex").write_text(rf"{preamble}{tables}\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "a.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout


@pytest.mark.usefixtures("no_figures")
@pytest.mark.filterwarnings("ignore:.*earlier release")
@pytest.mark.parametrize(
    "manifest", sorted(FIXTURES.glob("format_*/*/sweep.json")), ids=lambda f: f.parts[-3]
)
def test_a_stored_sweep_states_its_setup_too(manifest, tmp_path):
    found = report(shutil.copytree(manifest.parent, tmp_path / "old"))
    setup = dict(next(iter(tables_of(found.page).values())))
    assert {"Data", "Clients", "Model", "Training", "Seeds", "Version"} <= setup.keys()
    assert "IoU" not in found.page.read_text()
