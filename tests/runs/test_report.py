"""Reports of a sweep whose numbers are written here."""

import csv
import json

import pytest
from PIL import Image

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
            write(run / "run.json", {"classes": ["a", "b"], "class_mix": [[1, 2], [3, 0], [2, 2]]})
            about = {"variant": NAME, "point": {"attack.clients": attackers}, "seed": seed}
            cells.append(about | {"candidate": {}, "rounds": 3, "run": run.name, "refusal": None})
    write(tmp_path / "sweep.json", {"cells": cells})
    return tmp_path


def test_tables_and_figures(lightyear, folder):
    status, output, _ = lightyear("report", folder, "--target", "0.7")
    assert status == 0
    for expected in ("last round", "70.0 ± 14.1 (2)", "2.0 (1; 1 never reached)", "2 kB", NAME):
        assert expected in output
    markdown, latex = ((folder / f"table.{kind}").read_text() for kind in ("md", "tex"))
    assert r"| =50% of a_b \& \<c\> \| \$d\$ | 70.0 ± 14.1 (2) | 70.0 ± 14.1 (2) |" in markdown
    assert "| 60.0 ± 14.1 (2) |" in markdown, "the worst client"
    assert "| 10.0 ± 0.0 (2) |" in markdown, "the deviation across clients"
    assert r"=50\% of a\_b \& \textless{}c\textgreater{} \textbar{} \$d\$ & 70.0 $\pm$" in latex
    with (folder / "tidy.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "honest_mean"]
    assert [float(row["value"]) for row in rows] == [0.5, 0.7, 0.8, 0.4, 0.5, 0.6] * 2
    assert {row["variant"] for row in rows} == {f"'{NAME}"}
    for name in ("curves", "bytes", "attackers", "acceptance", "class_mix"):
        assert (folder / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        with Image.open(folder / "figures" / f"{name}.png") as image:
            assert len(image.getcolors(10**6)) > 10


@pytest.mark.usefixtures("no_figures")
def test_the_best_round_by_validation_and_another_layout(lightyear, folder):
    _, output, _ = lightyear("report", folder, "--best", "--rows", "attack.clients")
    assert "best validation score" in output
    assert "| 2 | 65.0 ± 7.1 (2) |" in (folder / "table.md").read_text()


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
