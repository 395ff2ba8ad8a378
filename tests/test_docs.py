"""The docs' examples run, and their links lead somewhere."""

import ast
import doctest
import importlib
import re
import runpy
import shlex
import shutil
from pathlib import Path

import jax
import nbformat
import numpy as np
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

import lightyear_jax
from lightyear_jax.config import parsing
from lightyear_jax.methods.catalogue import METHODS
from tests.data.files import grey, load, noise, values
from tests.helpers import EXAMPLES, PUBLIC, ROOT, slow

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def write_examples(page):
    """Save each block that starts with a file's name, and return the others."""
    unnamed = []
    for language, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL):
        if named := re.match(r"# (\w+\.\w+)\n", code):
            Path(named[1]).write_text(code)
        else:
            unnamed.append((language, code))
    return unnamed


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    devices = jax.devices()
    monkeypatch.setattr(jax, "devices", lambda: devices[:1])  # as on a reader's machine


@pytest.mark.end_to_end
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    "name",
    [
        "models",
        "federations",
        "kernels",
        "python",
        "parts",
        "scans",
        "tasks",
        "time",
        *slow("config", "sweeps"),
    ],
)
def test_examples_run(lightyear, name):
    examples = [one for one in write_examples(ROOT / "docs" / f"{name}.md") if one[0]]
    assert examples
    shutil.copy(EXAMPLES / "transformer.py", ".")
    for index in range(48 * (name == "scans")):
        place = f"scans/{['Oslo', 'Porto'][index % 2]}/{index % 3}" if index > 2 else "new_scans"
        grey(Path(place, f"{index}.png"), 60 * (index % 3) + index)
    for language, code in examples:
        if language == "python":
            exec(compile(code, name, "exec"), {})
        for line in code.splitlines() if language == "sh" else ():
            status, output, errors = lightyear(*shlex.split(line)[1:])
            assert status == 0, errors
            assert "Diverged" not in output
    if name == "tasks":
        before, after = (lightyear_jax.load(f"out/{one}").summary for one in ("before", "after"))
        assert after["honest_mean"] < 0.9 * before["honest_mean"]
    if name == "python":
        assert b"honest_worst" in next(Path("out/board").iterdir()).read_bytes()


@pytest.mark.end_to_end
def test_the_notebook_runs_and_is_stored_without_outputs(monkeypatch):
    notebook = nbformat.read(EXAMPLES / "study.ipynb", nbformat.NO_CONVERT)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    NotebookClient(notebook, km=AsyncKernelManager(transport="ipc")).execute(cleanup_kc=True)
    *_, shown, predicted = (one.data for cell in cells for one in cell.outputs if "data" in one)
    assert "west (held out)" in shown["text/html"]
    assert "<img" in shown["text/html"]
    assert len(ast.literal_eval(predicted["text/plain"])) == 5


def public_things():
    """But for the built-in methods, which have a page, and for the names of types."""
    for package in map(importlib.import_module, PUBLIC):
        for name in set(package.__all__) - {"Info", "Scorer", "Tree", "Variables"}:
            if (thing := getattr(package, name)) not in METHODS.values():
                yield name, thing


@pytest.mark.parametrize("name", sorted(dict(public_things())))
def test_each_public_name_has_an_example_that_runs(name):
    thing = dict(public_things())[name]
    examples = [test for test in doctest.DocTestFinder().find(thing, name) if test.examples]
    assert examples
    for example in examples:
        assert not doctest.DocTestRunner().run(example).failed


def test_a_new_rule_attack_and_stage_take_under_thirty_lines():
    write_examples(ROOT / "docs" / "python.md")
    for name in ("rule", "attack", "stage"):
        assert len(Path(f"my_{name}.py").read_text().splitlines()) < 30


def test_the_documented_defaults_are_the_defaults():
    write_examples(ROOT / "docs" / "config.md")
    assert parsing.load("defaults.toml").dotted_keys() == parsing.load({}).dotted_keys()


def test_the_tiny_imagenet_recipe():
    root = Path("tiny-imagenet-200")
    for value, file in enumerate(["train/n01/images/a", "train/n02/images/b", "val/images/val_0"]):
        grey(root / f"{file}.JPEG", 100 * value)
    grey(root / "test/images/test_0.JPEG", 0)  # which has no label
    (root / "val" / "val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t32\t44\t62\n")
    write_examples(ROOT / "docs" / "data.md")
    runpy.run_path("tiny_imagenet.py")
    dataset = load(root)
    assert values(dataset) == pytest.approx([0, 100, 200], abs=1)
    assert (dataset.y.tolist(), dataset.subset.tolist()) == ([0, 1, 1], [0, 0, 2])


def test_the_ultrasound_recipe():
    Path("ultrasound_pickles").mkdir()
    scan = {"image": noise(4, 4, 3), "structures": {"liver": np.eye(4), "vein": np.ones((4, 4))}}
    np.save("ultrasound_pickles/P01_IMG1.npy", scan)
    write_examples(ROOT / "docs" / "data.md")
    runpy.run_path("ultrasound.py")
    dataset = load("ultrasound")
    np.testing.assert_array_equal(dataset.x[0], scan["image"])
    np.testing.assert_array_equal(dataset.y[0], np.eye(4))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_experiment_files_exist(page):
    text = page.read_text()
    for file in re.findall(r"experiments/[\w/]+\.\w+", text):
        assert (ROOT / file).is_file()
    for file in re.findall(r"`((?:\w+/)+\w+\.py)`", text):
        assert (ROOT / file).is_file() or (ROOT / "lightyear_jax" / file).is_file()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}
