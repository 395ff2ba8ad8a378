"""What every method must do."""

import jax
import numpy as np
import pytest

from lightyear_jax import build
from lightyear_jax.core.options import Options, option
from lightyear_jax.methods.catalogue import METHODS
from tests.helpers import (
    TINY,
    assert_close,
    run_tiny,
    slow_but,
    small_images,
    traced_once,
    without_seconds,
)

SGD = {"train.optimizer": "sgd", "train.lr": 0.05, "train.epochs": 3, "train.batch_size": 16}
OWN = {"dfedavgm": {"train.lr": 0.02}, "dfedsam": {"train.lr": 0.01}, "dispfl": {"train.lr": 0.1}}
OWN |= {"bulyan": {"method.f": 0}, "fedadam": {"server.lr": 0.1}, "fedyogi": {"server.lr": 0.1}}
OWN |= {name: {"train.epochs": 30} for name in ("fedbuff", "fedasync", "ad_psgd")}  # few train
OWN["fedbn"] = {"model.name": "cnn", "model.channels": [4], "model.batch_norm": True}


def settings_of(name):
    rule = METHODS[name]
    graph = (
        {"topology.name": "ring", "topology.dynamic": True} if rule().needs.links == "graph" else {}
    )
    train = {} if not rule().needs.trains else SGD | OWN.get(name, {})
    return {"method.name": name, "checkpoint.every": 2, **graph, **train}


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", METHODS)
def test_contract(name, tmp_path):
    settings = settings_of(name)

    with traced_once():
        whole = run_tiny(settings, tmp_path)
        assert whole.summary["status"] == "done"
        assert whole.summary["honest_mean"] > 0.4, "it learns"
        assert (whole.metrics[0]["bytes_sent"] > 0) == (name != "local")

        (tmp_path / "summary.json").unlink()
        (tmp_path / "checkpoints" / "3").rename(tmp_path / "checkpoints" / "partial")
        resumed = run_tiny(settings, tmp_path)
        assert resumed.metrics[:2] == whole.metrics[:2], "it resumes after round 2"
        assert without_seconds(resumed.metrics) == without_seconds(whole.metrics)
        assert_close(resumed.models, whole.models, 0)

        assert run_tiny(settings | {"seed": 1, "train.lr": 0.02}).summary != whole.summary


SHARDED = ["cs_plus", "gradient_tracking", "ntk_fl", "scaffold", "krum"]


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", slow_but(SHARDED, METHODS))
def test_two_devices_change_only_the_rounding(name):
    whole, sharded = (run_tiny(settings_of(name) | {"compute.devices": n}) for n in (1, 2))
    assert_close(sharded.models, whole.models, 1e-3 if name.startswith("ntk") else 1e-5)
    assert sharded.metrics[-1]["bytes_sent"] == whole.metrics[-1]["bytes_sent"]


@pytest.mark.parametrize("name", METHODS)
def test_a_step_keeps_its_states_shapes_and_types(name):
    method, federation = build(TINY | settings_of(name), data=small_images())
    key = jax.random.key(0)
    before = jax.eval_shape(method.init, key, federation)
    after, _ = jax.eval_shape(method.step, key, before, federation)
    described = [jax.tree.map(lambda a: (a.shape, np.dtype(a.dtype)), s) for s in (before, after)]
    assert described[0] == described[1]
    models = jax.eval_shape(method.client_models, after)
    assert {len(leaf) for leaf in jax.tree.leaves(models)} == {5}


def test_jit_can_tell_bare_options_of_like_fields_apart():
    class Double(Options):
        rate: float = option(1.0, "a factor")

        def of(self, x):
            return 2 * self.rate * x

    class Triple(Double):
        def of(self, x):
            return 3 * self.rate * x

    apply = jax.jit(lambda options, x: options.of(x))
    assert jax.tree.structure(Double()) != jax.tree.structure(Triple())
    assert [apply(kind().replace(rate=2.0), 1) for kind in (Double, Triple)] == [4, 6]


def test_jit_can_tell_rules_and_attacks_of_like_options_apart():
    def structure(name, attack):
        settings = {"method.name": name, "attack.name": attack, "attack.clients": 1}
        return jax.tree.structure(build(TINY | settings, data=small_images())[0])

    assert structure("fedprox", "head") == structure("fedprox", "head")
    assert structure("fedprox", "head") != structure("fedavgm", "head")
    assert structure("fedprox", "head") != structure("fedprox", "sign_flip")
