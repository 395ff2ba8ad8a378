"""Programs keep working, and stored runs keep opening."""

import dataclasses
import importlib
import inspect
import re
import shutil

import numpy as np
import pytest

from lightyear_jax import cli, load
from lightyear_jax.config.parsing import SECTIONS
from lightyear_jax.config.sections import RunOptions
from lightyear_jax.core import options
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.models.catalogue import MODELS
from lightyear_jax.runs.result import Result
from lightyear_jax.runs.upgrades import FORMAT_VERSION
from lightyear_jax.stages.attacks.catalogue import ATTACKS
from tests.helpers import FIXTURES, PUBLIC, assert_close

IMAGES = FIXTURES / "format_1" / "images.npz"
# Members that the rounds use among themselves, and that the docs do not offer.
MACHINERY = {
    *("axis", "bind", "cohort_size", "combine", "encode", "model_parts"),
    *("outgoing", "pretrained", "replace", "resolve", "shared_floats", "trainer"),
    *("poisoners", "attack_start", "updated", "scorer_runs_model"),
    *("after_first_layer", "forges", "poisons_data", "tailors", "tailored", "persists"),
    *("trusting_weights", "with_own_work", "vectors", "keeps_own_models", "working_bytes"),
    *("requested", "remembered", "fine_tunes", "fine_tuned", "takes_plain_mean", "reads_others"),
    *("fit_only", "with_options"),
}
OWN_MACHINERY = {"PeerRule": {"message_bytes"}, "Trainer": {"options", "poison", "rounds", "steps"}}
OWN_MACHINERY["Trainer"] |= {"losses", "training_gradient"}
OWN_MACHINERY["Cohort"] = {"start"}


def arguments(function):
    """A line an argument, so that adding one breaks no line."""
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        where = "" if one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) else f"{place}:"
        yield where + one.name + ("" if one.default is one.empty else f"={one.default!r}")


def members(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from (f"{name}({argument})" for argument in arguments(thing))
    elif dataclasses.is_dataclass(thing):
        names = {*vars(thing), *(field.name for field in dataclasses.fields(thing))}
        for member in sorted(names - MACHINERY - OWN_MACHINERY.get(thing.__name__, set())):
            if not member.startswith("_"):
                yield from members(f"{name}.{member}", getattr(thing, member, None))


def surface():
    for package in PUBLIC:
        module = importlib.import_module(package)
        for name in module.__all__:
            yield from members(f"{package}.{name}", getattr(module, name))
    yield from members("result", Result)
    tables = {"": RunOptions, **SECTIONS}
    for section, catalogue in {"method": METHODS, "attack": ATTACKS, "model": MODELS}.items():
        tables |= {f"{section} {name}": cls for name, cls in catalogue.items()}
    for table, cls in tables.items():
        yield f"[{table}]"
        yield from (f"[{table}] {k} = {f.default!r}" for k, f in options.declared(cls).items())
    for name, command in cli.new_parser()._actions[-1].choices.items():
        yield from (
            f"lightyear {name} {flag}" for flag in re.findall(r"--\w+", command.format_help())
        )


def test_the_public_surface_is_pinned():
    pinned, found = set((FIXTURES / "surface.txt").read_text().splitlines()), set(surface())
    assert not pinned - found, "released names must keep working"
    assert not found - pinned, "add new names to surface.txt, which keeps them for good"


@pytest.mark.end_to_end
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("name", ["lightyear", "scaffold", "ntk_dfl"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_opens_reports_and_resumes(lightyear, tmp_path, version, name):
    stored = FIXTURES / f"format_{version}"
    out, data = shutil.copytree(stored / name, tmp_path / "run"), np.load(IMAGES)
    before = load(out)
    assert before.summary["format_version"] == version
    accuracy = np.mean(before.predict(data["x_test"]).argmax(1) == data["y_test"])
    assert accuracy == pytest.approx(before.summary["global"])
    assert f"{100 * before.summary['honest_mean']:.1f} (1)" in lightyear("report", out)[1]

    labels = lightyear("predict", out, IMAGES)[1].splitlines()[1:]
    assert np.mean([int(row.split(",")[2]) for row in labels] == data["y_test"]) == accuracy

    words = ["run", out / "config.toml", f"data.source={IMAGES}", "rounds=3"]
    words.append("compute.devices=2")  # as a default run has on two cores; the stored one had 1
    assert lightyear(*words, "--out", out)[0] == 0
    assert load(out).metrics[:2] == before.metrics
    assert lightyear(*words, "--out", tmp_path / "fresh")[0] == 0
    assert_close(load(out).models, load(tmp_path / "fresh").models, 2e-3)
