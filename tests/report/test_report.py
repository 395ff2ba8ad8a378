"""Reports of a sweep whose numbers are written here."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from lightyear_jax.reporting import formats, results
from lightyear_jax.reporting.tables import Table
from tests.helpers import read_table

NAME = "=50% of a_b & <c> | $d$"
# Each seed's (honest_mean, validation_mean) in rounds 1 to 3.
CURVES = [[(0.5, 0.5), (0.7, 0.9), (0.8, 0.6)], [(0.4, 0.4), (0.5, 0.5), (0.6, 0.6)]]


@pytest.fixture
def folder(tmp_path):
    def write(path, *records):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"format_version": 1, **r}) + "\n" for r in records))

    cells = []
    for attackers in (1, 2):
        for seed, curve in enumerate(CURVES):
            run = tmp_path / "runs" / f"{attackers}-{seed}"
            lines = [
                {"round": round, "bytes_sent": 1000, "honest_mean": test, "validation_mean": valid}
                | {"honest_worst": test - 0.1, "per_client": [0, test - 0.1, test + 0.1]}
                for round, (test, valid) in enumerate(curve, 1)
            ]
            write(run / "metrics.jsonl", *lines)
            write(run / "summary.json", {**lines[-1], "metric": "accuracy", "attackers": [0]})
            write(run / "diagnostics.jsonl", *[{"accepted": [[1], [2], [0, 1]]}] * 3)
            write(run / "run.json", {"classes": ["_a", "b"], "class_mix": [[1, 2], [3, 0], [2, 2]]})
            about = {"variant": NAME, "point": {"attack.clients": attackers}, "seed": seed}
            cells.append(about | {"candidate": {}, "rounds": 3, "run": run.name, "refusal": None})
    write(tmp_path / "sweep.json", {"cells": cells})
    return tmp_path


def test_tables_and_figures(lightyear, folder, figures):
    status, output, _ = lightyear("report", folder, "--target", "0.7")
    assert status == 0
    for expected in (
        "last round",
        "70.0 ± 14.1 (2)",
        "> 2.5 (2; 1 never reached)",
        "> 2.5 kB",
        NAME,
    ):
        assert expected in output
    markdown, latex = (read_table(folder / f"table.{kind}") for kind in ("md", "tex"))
    assert r"| =50% of a_b \& \<c\> \| \$d\$ | 70.0 ± 14.1 (2) | 70.0 ± 14.1 (2) |" in markdown
    assert "| clients | mean | worst client | deviation |" in markdown
    assert "| 2 | 70.0 ± 14.1 (2) | 60.0 ± 14.1 (2) | 10.0 ± 0.0 (2) |" in markdown
    assert r"=50\% of a\_b \& \textless{}c\textgreater{} \textbar{} \$d\$ & 70.0 $\pm$" in latex
    with (folder / "table.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["metric"] == "rounds_to_target")
    assert [row[key] for key in ("mean", "never_reached", "mean_exceeds")] == ["", "1", "2.5"]
    with (folder / "tidy.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "honest_mean"]
    assert [float(row["value"]) for row in rows] == [0.5, 0.7, 0.8, 0.4, 0.5, 0.6] * 2
    assert {row["variant"] for row in rows} == {f"'{NAME}"}
    for name in ("curves", "bytes", "attackers", "acceptance", "class_mix"):
        assert (folder / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        with Image.open(folder / "figures" / f"{name}.png") as image:
            assert len(image.getcolors(10**6)) > 10

    curve, cost, attackers = (figures[name].axes[0] for name in ("curves", "bytes", "attackers"))
    np.testing.assert_allclose(curve.lines[0].get_xydata(), [[1, 45], [2, 60], [3, 70]])
    band = curve.collections[0].get_paths()[0].vertices
    assert np.unique(band[band[:, 0] == 3, 1]) == pytest.approx([55.86, 84.14], abs=0.01)
    assert 10 ** cost.lines[0].get_xdata() == pytest.approx([1000, 2000, 3000])
    np.testing.assert_allclose(attackers.lines[0].get_xydata(), [[1, 70], [2, 70]])
    assert figures["curves"].legends[0].get_texts()[0].get_text() == NAME
    pairs, by_round = (ax.images[0].get_array().tolist() for ax in figures["acceptance"].axes[:2])
    assert pairs == [[0, 1, 0], [0, 0, 1], [1, 1, 0]]
    assert by_round == [[0.5, 1, 1]] * 3
    stacked = [area.get_data().values.tolist() for area in figures["class_mix"].axes[0].patches]
    assert stacked == [[3, 3, 4], [1, 3, 2]]


def test_score_against_the_epsilon_of_the_rounds_that_are_reported(lightyear, folder, figures):
    manifest = json.loads((folder / "sweep.json").read_text())
    for cell in manifest["cells"]:
        noise = {1: 2.0, 2: 0.0}[cell["point"]["attack.clients"]]
        cell |= {"point": {"privacy.noise": noise}, "rounds": 2}
        file = folder / "runs" / cell["run"] / "summary.json"
        spent = {"epsilon": 99 if noise else None, "noise": noise, "sampling_rate": 1}
        file.write_text(json.dumps(json.loads(file.read_text()) | spent | {"delta": 1e-5}))
    (folder / "sweep.json").write_text(json.dumps(manifest))
    assert lightyear("report", folder)[0] == 0
    ax = figures["epsilon"].axes[0]
    # Two rounds have the Rényi divergence 2α/(2 · 2²), which Canonne et al. (2020) convert.
    order = np.linspace(2, 30, 999)
    wanted = min(order / 4 + np.log1p(-1 / order) - np.log(1e-5 * order) / (order - 1))
    assert ax.lines[0].get_xydata()[0] == pytest.approx([wanted, 60], rel=1e-3)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["3.2", "∞"]


@pytest.mark.usefixtures("no_figures")
def test_the_best_round_by_validation_and_another_layout(lightyear, folder):
    _, output, _ = lightyear("report", folder, "--best", "--rows", "attack.clients")
    assert "best validation score" in output
    assert "| 2 | 65.0 ± 7.1 (2) |" in read_table(folder / "table.md")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--metric", "honest_men"], "Did you mean honest_mean?"),
        (["--rows", "attack.client"], "Did you mean attack.clients?"),
        (["--target", "85"], "such as 0.85"),
    ],
)
def test_refusals(lightyear, folder, words, message):
    status, _, errors = lightyear("report", folder, *words)
    assert status == 2
    assert message in errors


def edit_cells(folder, change):
    manifest = json.loads((folder / "sweep.json").read_text())
    (folder / "sweep.json").write_text(json.dumps(manifest | {"cells": change(manifest["cells"])}))


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("values", "header"),
    [([{"lr": 1}, {"epochs": 1}], "| lr=1 | epochs=1 |"), ([1, "1"], "| 1 | '1' |")],
)
def test_values_that_read_alike_keep_their_own_cells(lightyear, folder, values, header):
    edit_cells(
        folder,
        lambda cells: [c | {"point": {"train": values[n // 2]}} for n, c in enumerate(cells)],
    )
    lightyear("report", folder)
    assert header in read_table(folder / "table.md")


def test_figures_name_every_class_and_their_seed(lightyear, folder, monkeypatch):
    texts = []

    def read(figure, path, **_):
        titles = [ax.get_title() for ax in figure.axes]
        for legend in figure.legends:
            titles += [text.get_text() for text in (legend.get_title(), *legend.get_texts())]
        texts.append("\n".join(titles))

    monkeypatch.setattr(Figure, "savefig", read)
    edit_cells(folder, lambda cells: [cell for cell in cells if cell["seed"] == 1])
    lightyear("report", folder)
    assert all("seed 1" in text for text in texts)
    assert texts[-1].endswith("b\n_a")


@pytest.mark.usefixtures("no_figures")
def test_a_cut_log_is_no_result(lightyear, folder):
    log = folder / "runs" / "1-0" / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    _, output, errors = lightyear("report", folder)
    assert "60.0 (1; 1 missing)" in output
    assert "metrics.jsonl is damaged" in errors


def test_any_text_compiles_as_latex(tmp_path):
    names = [NAME, "Δ ≥ ω·µ² → ∞", 'ℝ «Łódź» ę "x"', "Москва 東京 😀\x00", "[a]*\\^~{}"]
    latex = formats.latex(Table("α ≤ ½", ["name", "ε"], [[name, "1 ± 2"] for name in names], 1))
    assert r"{\ensuremath{\Delta}} {\ensuremath{\geq}} {\ensuremath{\omega}}" in latex
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "a.tex").write_text(rf"{preamble}{latex}\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "a.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout


def test_a_race_is_tuned_by_the_time_to_its_target_on_validation_data(tmp_path):
    def run(pace, scores, tests):
        found = results.Run(
            {"variant": "a", "point": {}, "candidate": {"pace": pace}}, tmp_path, None
        )
        lines = [
            {"simulated_seconds": pace * n, "validation_mean": one, "honest_mean": test}
            for n, (one, test) in enumerate(zip(scores, tests, strict=True), 1)
        ]
        vars(found).update(lines=lines, status="done")
        return found

    runs = [run(1, [0.1, 0.5], [1, 1]), run(2, [0.5, 0.7], [0, 0]), run(9, [0.7, 0.9], [1, 1])]
    chosen = [results.group(runs, False, race)[0].tuned["pace"] for race in (None, 0.6, 0.95)]
    assert chosen == [9, 2, 9]
