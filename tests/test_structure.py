"""Imports point one way, and features combine by composition."""

import ast
import graphlib
import importlib
import inspect
import re
from pathlib import Path

import pytest

from lightyear_jax import methods
from lightyear_jax.config.parsing import SECTIONS
from lightyear_jax.core import options
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.models.catalogue import MODELS
from lightyear_jax.stages.attacks.catalogue import ATTACKS
from tests.helpers import EXAMPLES, PUBLIC, ROOT

# A module may import its own folder, and the folders of earlier lines.
LAYERS = [
    ["core"],
    ["host", "aggregators"],
    ["compute"],
    ["data", "models"],
    ["training", "kernels", "links"],
    ["stages"],
    ["methods"],
    ["config"],
    ["runs"],
    ["reporting"],
    ["study", "cli"],
]
PACKAGE = ROOT / "lightyear_jax"
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or not path.name.startswith("_")
}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            for alias in node.names:
                name = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if name.startswith("lightyear_jax.") and alias.name != "__version__":
                    yield name.removeprefix("lightyear_jax.")


IMPORTS = [(module, name) for module, tree in TREES.items() for name in imported(tree)]


def test_imports_point_one_way():
    height = {folder: index for index, layer in enumerate(LAYERS) for folder in layer}
    pairs = {(module.partition(".")[0], name.partition(".")[0]) for module, name in IMPORTS}
    pairs -= {("methods", "InputError")}  # which the package itself exports
    assert ("runs", "methods") in pairs
    assert not [(a, b) for a, b in pairs if a != b and height[b] >= height[a]]


def test_the_jobs_of_a_run_point_one_way():
    jobs = ["placing", "storing", "preparing", "evaluating", "predicting", "running"]
    pairs = [(m.split("."), name.split(".")) for m, name in IMPORTS]
    within = {(a[1], b[1]) for a, b in pairs if a[0] == b[0] == "runs"}
    assert {job for job, _ in within} == set(jobs)
    assert not [(a, b) for a, b in within if jobs.index(b) > jobs.index(a)]


def test_no_modules_import_each_other():
    """But for `methods`, which exports the built-in methods that are written with it."""
    graph = {module: set() for module in TREES}
    for module, name in IMPORTS:
        graph[module] |= {name, name.rpartition(".")[0]} & TREES.keys()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_reports_read_folders_alone():
    allowed = r"core|host|reporting|config\.(declarations|dotted)"
    allowed += r"|runs\.storing\.folder|data\.dataset\.Rows"
    assert not [n for m, n in IMPORTS if m.startswith("report") and not re.match(allowed, n)]


BUILT_IN = sorted(
    p for kind in ("peer", "server", "ntk") for p in PACKAGE.glob(f"methods/{kind}/*.py")
)


@pytest.mark.parametrize("file", [*BUILT_IN, *EXAMPLES.glob("*.py")], ids=lambda file: file.stem)
def test_a_method_is_a_file_that_a_user_could_have_written(file):
    tree = ast.parse(file.read_text())
    packages = {name.partition(".")[2]: importlib.import_module(name) for name in PUBLIC}
    public = {f"{at}.{name}".lstrip(".") for at, one in packages.items() for name in one.__all__}
    assert set(imported(tree)) <= public | packages.keys()
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Attribute)):
        owner = ast.unparse(node.value)
        assert not re.match("_[a-z]", node.attr) or owner in ("self", "planned"), ast.unparse(node)
        assert owner not in packages or f"{owner}.{node.attr}" in public, ast.unparse(node)


def test_every_built_in_method_is_exported_from_such_a_file():
    for cls in METHODS.values():
        assert cls.__name__ in methods.__all__
        assert Path(inspect.getfile(cls)) in BUILT_IN


def test_the_runner_knows_no_methods_name_and_probes_none():
    for module, tree in TREES.items():
        if module.startswith(("config", "runs")) and module != "runs.storing.upgrades":
            words = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            assert not words & METHODS.keys(), module
        if module.startswith(("config", "methods", "stages")):
            assert "hasattr" not in ast.unparse(tree), module


def test_help_is_in_words():
    for cls in (*SECTIONS.values(), *METHODS.values(), *ATTACKS.values(), *MODELS.values()):
        for name, field in options.declared(cls).items():
            assert not re.search(r"[Α-ω]|^\w([:;]|$)", field.metadata["help"]), (cls, name)
