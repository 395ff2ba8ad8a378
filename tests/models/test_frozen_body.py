"""A frozen body runs once, and changes nothing else. The oracle is the run without features."""

import contextlib
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lightyear_jax import InputError, build, features, run
from lightyear_jax.config import grid, loading, parsing
from lightyear_jax.core import trees
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing import frozen_features
from lightyear_jax.runs.preparing.experiment import prepare
from lightyear_jax.runs.running.sweep import sweep
from tests import programs
from tests.helpers import TINY, assert_close, run_tiny, slow, slow_but, small_images
from tests.methods.test_contract import settings_of

FROZEN = {"model.frozen": "body*", "method.name": "fedavg", "rounds": 2}
SGD = {"train.optimizer": "sgd", "train.lr": 0.05}
BODY = 37  # its width, by which its products are known in a program


class Net(nn.Module):
    num_classes: int
    between: str = ""

    @nn.compact
    def __call__(self, x, train):
        x = x.reshape(len(x), -1) * np.linspace(0.5, 1.5, 49)[None]
        y = nn.Dense(BODY, name="body_0")(x)
        y = nn.relu(nn.BatchNorm(use_running_average=not train, name="body_norm")(y))
        if self.between == "dropout":
            y = nn.Dropout(0.3, deterministic=not train)(y)
        if self.between == "batch mean" and train:
            y -= y.mean(0, keepdims=True)
        y = nn.Dense(12, name="body_1")(y)
        if self.between == "skip":
            y = jnp.concatenate([y, x[:, :3]], 1)
        y = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Dense(16)(y)))
        return nn.Dense(self.num_classes, name="head")(nn.Dropout(0.2, deterministic=not train)(y))


class NnxNet(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.body, self.head = (
            nnx.Linear(49, BODY, rngs=rngs),
            nnx.Linear(BODY, num_classes, rngs=rngs),
        )

    def __call__(self, x):
        return self.head(nnx.relu(self.body(x.reshape(len(x), -1))))


@contextlib.contextmanager
def without_features():
    with mock.patch.object(frozen_features.Heads, "of", return_value=frozen_features.Heads()):
        yield


def prepared(settings, model=Net):
    base = {key: value for key, value in TINY.items() if key != "model.hidden"}
    parsed = parsing.load(base | FROZEN | settings, data=small_images(), model=model)
    return prepare(loading.load(parsed))


def started(settings, model=Net):
    experiment = prepared(settings, model)
    compiled = Programs(experiment.method, experiment.federation(), 0)
    state = compiled.init()
    return experiment, state, experiment.with_features(compiled.federation, state.shared["frozen"])


def first_layers(experiment, state, federation):
    """How often the round's program names the body's first product."""
    jaxpr = jax.make_jaxpr(experiment.method.step)(jax.random.key(0), state, federation).jaxpr
    shapes = (eqn.outvars[0].aval.shape for eqn, _ in programs.named(jaxpr, "dot_general"))
    return sum(BODY in shape for shape in shapes)


def assert_unchanged(settings, model=Net):
    found = run_tiny(FROZEN | settings, model=model)
    with without_features():
        wanted = run_tiny(FROZEN | settings, model=model)
    assert_close(found.models, wanted.models, 1e-3)
    for key in ("per_client", "validation_mean", "global"):
        assert found.summary[key] == pytest.approx(wanted.summary[key], abs=0.004)
    assert found.metrics[0]["bytes_sent"] == wanted.metrics[0]["bytes_sent"]


def of_method(name):
    return {k: v for k, v in settings_of(name).items() if not k.startswith("model.")}


@pytest.mark.parametrize("name", slow_but(["lightyear_shielded", "fedvg", "ntk_dfl"], METHODS))
def test_no_round_runs_the_body(name):
    experiment, state, federation = started(of_method(name))
    assert first_layers(experiment, state, experiment.federation())
    assert not first_layers(experiment, state, federation)


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "settings",
    [
        SGD | {"method.name": "lightyear_shielded", "compute.devices": 2, "eval.details": True},
        {"method.name": "ntk_dfl", "method.steps": [100], "method.loss": "squared"}
        | {"attack.name": "label_flip", "attack.clients": 2},
        *slow(
            SGD | {"method.name": "fedvg", "method.mode": "training"},
            SGD
            | {
                "method.name": "fedrep",
                "compute.path": "accelerator",
                "data.partition": "dirichlet",
            },
            SGD | {"method.name": "ubar", "attack.name": "backdoor", "attack.clients": 2},
            SGD | {"method.name": "elastic", "train.augment": ["flip"]},
            SGD | {"method.name": "lightyear", "method.layer": "body_1"},
            SGD | {"method.name": "dfedavg", "attack.name": "adaptive", "attack.clients": 2},
            SGD | {"model.frozen": ["body*", "!*/var"], "eval.ranked_average": True},
        ),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_the_result_is_the_same(settings):
    assert_unchanged(settings)


@pytest.mark.end_to_end
@pytest.mark.parametrize("between", ["dropout", *slow("batch mean", "skip")])
def test_the_result_is_the_same_for_any_body(between):
    assert_unchanged(SGD | {"model.between": between})


@pytest.mark.end_to_end
def test_an_nnx_model_and_listed_clients_take_features_too():
    with mock.patch("lightyear_jax.runs.placing.placement._MOST_COPIED_CLIENTS", 2):
        crowd = SGD | {"data.partition": "dirichlet_overlap", "data.clients": 60}
        assert started(crowd, NnxNet)[2].train.pool.features.shape == (1300, BODY)
        assert_unchanged(crowd, NnxNet)


@pytest.mark.parametrize(
    ("settings", "training", "others"),
    [
        ({}, 12, 12),
        ({"model.between": "dropout"}, BODY, 12),
        ({"model.between": "skip"}, 15, 15),
        ({"model.between": "batch mean"}, None, 12),
        ({"train.augment": ["flip"]}, None, 12),
        ({"model.frozen": "body_1"}, None, None),
        ({"compute.differentiable": True}, None, None),
        ({"compute.memory": 0.0003}, None, None),
    ],
    ids=str,
)
def test_what_stays_fixed_is_kept(settings, training, others):
    *_, federation = started(settings)
    splits = (federation.train, federation.validation, federation.test, federation.global_test)
    widths = [None if one.features is None else one.features.shape[-1] for one in splits]
    assert widths == [training, others, others, others]


@pytest.mark.parametrize(("attack", "runs_the_body"), [("label_flip", False), ("backdoor", True)])
@pytest.mark.parametrize("method", ["fedavg", "ntk_fl"])
def test_only_a_poison_of_the_pixels_runs_the_body(method, attack, runs_the_body):
    settings = {"method.name": method, "attack.name": attack, "attack.clients": 1}
    assert bool(first_layers(*started(settings))) == runs_the_body


def test_other_pixels_or_weights_leave_no_features_behind():
    experiment, state, federation = started({})
    samples, model = federation.global_test, state.shared["model"]
    trainer = experiment.method.holding(state).trainer
    for changed in (samples.replace(x=255 - samples.x), samples.replace(std=2 * samples.std)):
        assert abs(trainer.loss(model, changed) - trainer.loss(model, samples)) > 1e-3
    assert federation.replace(pretrained=None).train.features is None


def test_a_loop_of_ones_own_gets_features_of_pretrained_weights_alone():
    experiment, state, _ = started({})
    assert experiment.with_features(experiment.federation(), None).train.features is None
    weights = (state.shared["frozen"], (None, None))
    with mock.patch("lightyear_jax.runs.preparing.starting._pretrained", return_value=weights):
        assert build(FROZEN, data=small_images(), model=Net)[1].train.features is not None


def test_the_memory_plan_counts_them():
    experiment, _, federation = started({})
    with without_features():
        plain = prepared({}).footprint
    splits = (federation.train, federation.validation, federation.test, federation.global_test)
    held = trees.nbytes([split.features for split in splits])
    assert experiment.footprint.device == plain.device + held
    assert experiment.footprint.process > plain.process + 2 * held


@pytest.mark.end_to_end
def test_a_sweep_computes_each_images_features_once(tmp_path):
    np.savez(tmp_path / "images.npz", **small_images())
    (tmp_path / "sweep.toml").write_text("""
        rounds = 1
        data = { source = "images.npz", clients = 2, partition = "iid" }
        model = { hidden = 8, frozen = "Dense_0" }
        method.name = "fedavg"
        grid."train.lr" = [0.1, 0.2, 0.3]
    """)
    body, asked = frozen_features.Body, []

    def counted(self, x, rows, real=body._computed):
        asked.append(len(rows))
        return real(self, x, rows)

    with mock.patch.object(body, "_computed", counted):
        assert sweep(grid.Plan.of(tmp_path / "sweep.toml", {}), tmp_path / "out", (0, 1)) == 0
    assert sum(asked[1:]) == 1300  # after one trial of the body


def test_features_are_the_bodys_outputs_and_a_source_of_their_own():
    data = {key: small_images()[key] for key in "xy"} | {"site": np.arange(1000) % 3}
    config = {"model.hidden": 8, "model.frozen": "Dense_0", "method.name": "fedavg", "rounds": 1}
    found, result = features(config, data=data), run(config, data=data)
    layer = jax.device_get(result.global_model["params"]["Dense_0"])
    wanted = result.standardised(data["x"]).reshape(1000, -1) @ layer["kernel"] + layer["bias"]
    np.testing.assert_allclose(found["x"], np.maximum(wanted, 0), atol=1e-5)
    assert found["site"].tolist() == data["site"].astype(str).tolist()
    assert build({}, data=found)[1].train.x.shape[2:] == (1, 1, 8)
    with pytest.raises(InputError, match="Freeze its first layers"):
        features({}, data=data)
