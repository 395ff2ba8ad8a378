"""A run is never taken for another, and never for a stranger to itself."""

import csv
import shutil
import subprocess
import sys
from functools import partial

import flax.linen as nn
import numpy as np
import pytest

from lightyear_jax import InputError, load
from lightyear_jax.config import loading, parsing
from lightyear_jax.host import fingerprints
from lightyear_jax.runs.storing import upgrades
from lightyear_jax.runs.storing.folder import RunFolder
from tests.helpers import FIXTURES, ROOT, read_lines, run_tiny, small_images

STORED = FIXTURES / "format_1"
NET = """
import flax.linen as nn

WIDTH = 8

def activation(x):
    return nn.relu(x)

class Net(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        first = nn.Dense(WIDTH, kernel_init=nn.initializers.normal(0.1))
        return nn.Dense(self.num_classes)(activation(first(x.reshape(len(x), -1))))
"""
NNX = """
from flax import nnx

class Inner(nnx.Module):
    def __init__(self, rngs):
        self.layer, self.rate = nnx.Linear(4, 2, rngs=rngs), 0.5

    def __call__(self, x):
        return self.rate * self.layer(x)

Net = nnx.Sequential(lambda x: x + 1, Inner(nnx.Rngs(0)), nnx.Dropout(0.25, rngs=nnx.Rngs(1)))
"""
RULE = """
from lightyear_jax.methods import PeerRule

class Net(PeerRule):
    def weigh(self, peer, scores):
        return peer.present * 0.1
"""
SCRIPT = """
import sys
from lightyear_jax.host import fingerprints
for source in sys.argv[1:]:
    exec(source)
    print(fingerprints.of(Net))
"""


def defined(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Net"]


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (NET, "WIDTH = 8", "WIDTH = 9"),
        (NET, "nn.relu", "nn.tanh"),
        (NET, "normal(0.1)", "normal(0.2)"),
        (NNX, "x + 1", "x + 2"),
        (NNX, "0.5", "0.6"),
        (NNX, "0.25", "0.3"),
        (NNX, "Rngs(0)", "Rngs(2)"),
        (NNX, "rate * self", "rate + self"),
        (RULE, "0.1", "0.2"),
        ("Net = lambda: OPTIONS['a']\nOPTIONS = {'a': [1]}", "[1]", "[2]"),
    ],
    ids=range(10),
)
def test_an_edit_changes_the_fingerprint_and_a_comment_does_not(source, old, new):
    harmless = f"# A note.\ndef unused(): ...\n{source}"
    found = [
        fingerprints.of(defined(text)) for text in (source, harmless, source.replace(old, new))
    ]
    assert found[0] == found[1] != found[2]


def test_fingerprints_repeat_in_another_process():
    command = [sys.executable, "-c", SCRIPT, NET, NNX, RULE]
    there = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert there.splitlines() == [fingerprints.of(defined(source)) for source in command[3:]]


def stack(num_classes, activation):
    return nn.Sequential([lambda x: x.reshape(len(x), -1), activation, nn.Dense(num_classes)])


@pytest.mark.parametrize(
    ("part", "make"),
    [
        ("model", lambda edited: partial(stack, activation=nn.tanh if edited else nn.relu)),
        ("model", lambda edited: lambda num_classes: stack(num_classes, lambda x: x + edited)),
        ("method", lambda edited: defined(RULE.replace("0.1", f"0.1{edited}"))()),
    ],
)
def test_objects_of_one_name_are_told_apart(tmp_path, part, make):
    first = run_tiny({"rounds": 1}, tmp_path, **{part: make(0)})
    assert run_tiny({"rounds": 1}, tmp_path, **{part: make(0)}).metrics == first.metrics
    with pytest.raises(InputError, match=f"the {part}'s code, or a value that it reads"):
        run_tiny({"rounds": 1}, tmp_path, **{part: make(1)})


def test_loading_after_the_models_file_changed(tmp_path):
    file, out, x = tmp_path / "net.py", tmp_path / "run", small_images()["x_test"]
    file.write_text(NET)
    logits = run_tiny({"model.name": f"{file}:Net", "model.hidden": None}, out).predict(x)
    file.write_text(NET + "# A note.\n")
    assert (load(out).predict(x) == logits).all()
    for edited in (NET.replace("relu", "tanh"), NET.replace("= 8", "= 4")):
        file.write_text(edited)
        with pytest.raises(InputError, match="has changed since this run"):
            load(out).predict(x)
    with (
        pytest.warns(UserWarning, match="differs from what this run trained"),
        pytest.raises(InputError, match=r"has shape \(8,\) there, and \(4,\) here"),
    ):
        load(out, model=defined(edited)).predict(x)


@pytest.mark.filterwarnings("ignore")
def test_stored_identities_are_todays_once_upgraded():
    """If this fails after you add a key, give it its earlier value in a new format's upgrade."""
    loaded = {}
    for case in read_lines(FIXTURES / "format_2" / "identities.jsonl"):
        parsed = parsing.load(case["settings"] | {"data.source": STORED / "images.npz"})
        stored = upgrades.upgraded({"format_version": 2, "identity": case["identity"]})
        identity = upgrades.as_begun(loading.load(parsed, loaded), stored).identity
        assert upgrades.identity_beside(stored, identity) == identity


def test_listing_the_classes_that_are_found_changes_no_identity():
    def identity(classes):
        return loading.load(parsing.load({"data.classes": classes}, data=small_images())).identity

    assert identity(list(range(10))) == identity(None) != identity(list(range(11)))


@pytest.mark.parametrize(("key", "kind"), [("y", "classes"), ("site", "sites")])
def test_other_names_make_another_run(tmp_path, key, kind):
    codes, settings = np.arange(40) % 2, {"rounds": 1, "data.clients": 2, "data.partition": "site"}
    data = {"x": small_images()["x"][:40], "y": codes, "site": np.sort(codes)}
    run_tiny(settings, tmp_path, data=data | {key: np.array(["ill", "well"])[data[key]]})
    with pytest.raises(InputError, match=rf"the {kind}: ill, well .* -> healthy, ill"):
        run_tiny(settings, tmp_path, data=data | {key: np.array(["healthy", "ill"])[data[key]]})


def test_other_headers_or_categories_make_another_run(tmp_path):
    def identity(header, kinds):
        rows = [f"{kinds[row % 2]},{row // 2 % 2}" for row in range(20)]
        (file := tmp_path / f"{header}{kinds}.csv").write_text(
            "\n".join([f"{header},label", *rows])
        )
        return loading.load(parsing.load({"data.source": file})).digest

    assert len({identity("arm", "ab"), identity("arm", "ac"), identity("ward", "ab")}) == 3


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("version", range(1, upgrades.FORMAT_VERSION + 1))
def test_a_stored_sweep_reports_is_skipped_and_extends(lightyear, tmp_path, version):
    def cells():
        rows = csv.DictReader((out / "table.csv").read_text().splitlines())
        counts = dict.fromkeys(["clients", "clients_unscored"])
        return [row | counts for row in rows if row["metric"].startswith("honest")]

    out = shutil.copytree(FIXTURES / f"format_{version}" / "sweep", tmp_path / "sweep")
    table, runs = cells(), sorted((out / "runs").iterdir())
    before = [RunFolder(run).metrics for run in runs]
    words = ["sweep", STORED / "sweep.toml", "--out", out]
    assert lightyear("report", out)[0] == lightyear(*words)[0] == 0
    assert cells() == table
    assert lightyear(*words, "rounds=3")[0] == 0
    assert sorted((out / "runs").iterdir()) == runs
    assert [load(run).metrics[:-1] for run in runs] == before
