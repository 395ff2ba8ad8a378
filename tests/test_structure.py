"""Imports point one way, and features combine by composition."""

import ast
import importlib
import inspect
import re

import pytest

from lightyear_jax.config.parsing import SECTIONS
from lightyear_jax.core import options
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.models.catalogue import MODELS
from lightyear_jax.stages.attacks.catalogue import ATTACKS
from tests.helpers import ROOT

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
    ["report"],
    ["cli"],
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
    assert ("runs", "methods") in pairs
    assert not [(a, b) for a, b in pairs if a != b and height[b] >= height[a]]


@pytest.mark.parametrize(
    ("importers", "forbidden"),
    [
        (r"(?!methods\.catalogue)", r"methods\.(peer|server|ntk)\."),
        (r"methods\.rounds", r"methods\.parts"),
        (r"report", r"(?!core|host|report|runs\.storing\.folder|data\.dataset\.Rows)"),
    ],
    ids=["only the catalogue imports a method", "rounds know no part", "reports read folders"],
)
def test_forbidden_imports(importers, forbidden):
    assert not [
        (m, name) for m, name in IMPORTS if re.match(importers, m) and re.match(forbidden, name)
    ]


def test_a_method_has_a_file_and_the_runner_knows_no_name():
    assert all(cls.__module__.endswith(f".{name}") for name, cls in METHODS.items())
    for module, tree in TREES.items():
        if module.startswith(("config", "runs")) and module != "runs.storing.upgrades":
            words = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            assert not words & METHODS.keys(), module


def test_no_class_has_more_than_three_ancestors_of_ours():
    depths = {
        cls: sum(base.__module__.startswith("lightyear_jax") for base in cls.__mro__[1:])
        for module in TREES
        for cls in vars(importlib.import_module(f"lightyear_jax.{module}")).values()
        if inspect.isclass(cls)
    }
    assert max(depths.values()) == 3, max(depths, key=depths.get)


def test_help_is_in_words():
    for cls in (*SECTIONS.values(), *METHODS.values(), *ATTACKS.values(), *MODELS.values()):
        for name, field in options.declared(cls).items():
            assert not re.search(r"[Α-ω]|^\w([:;]|$)", field.metadata["help"]), (cls, name)
