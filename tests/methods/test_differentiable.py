"""`jax.grad` through rounds, against finite differences; and stepping by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax import InputError, build
from lightyear_jax.methods import trees
from tests.helpers import slow
from tests.methods.toy import toy_data
from tests.programs import KEY

SGD = {"train.optimizer": "sgd", "train.lr": 0.1, "train.batch_size": 8}
EXPM = {"method.loss": "squared", "method.solver": "expm", "method.steps": [5], "train.lr": 0.1}
CASES = {
    "fedavg": SGD | {"method.clients_per_round": 3, "network.dropout": 0.2, "train.clip_norm": 1.0},
    "dfedavg": {"train.batch_size": 8, "train.lr": 0.01, "compute.devices": 2},
    "scaffold": SGD | {"compute.chunk": 1},
    "ntk_dfl": EXPM | {"topology.name": "ring", "compute.devices": 2},
    "fedadam": SGD | {"attack.name": "ipm", "attack.clients": 1},
    "fedvg": SGD | {"method.norm": "l2"},
    "median": SGD | {"attack.name": "sign_flip", "attack.clients": 1},
    "lightyear": SGD,
    "afa": SGD,
    "gradient_tracking": SGD | {"compute.devices": 2},
}


def built(name, settings):
    config = {"method.name": name, "model.hidden": 6, "compute.devices": 1}
    return build(config | {"compute.differentiable": True} | settings, data=toy_data())


@pytest.mark.parametrize("name", [*list(CASES)[:4], *slow(*list(CASES)[4:])])
def test_gradients_match_finite_differences(name):
    with jax.enable_x64():
        method, federation = built(name, CASES[name])

        def loss(factors):
            """Of the rate, and of the first weights."""
            tuned = method.with_options({"train.lr": factors[0] * CASES[name]["train.lr"]})

            def wide(path, leaf):
                factor = factors[1] if "model" in trees.path_name(path) else 1
                return leaf.astype(float) * factor if leaf.dtype == jnp.float32 else leaf

            state = jax.tree.map_with_path(wide, tuned.init(KEY, federation))
            state, _ = jax.lax.scan(lambda s, _: tuned.step(KEY, s, federation), state, length=2)
            own = trees.take(federation.validation, 0)
            return tuned.trainer.loss(tuned.global_model(state), own)

        both, ones = jax.jit(jax.value_and_grad(loss)), np.ones(2)
        differences = [(both(ones + h)[0] - both(ones - h)[0]) / 2e-4 for h in 1e-4 * np.eye(2)]
        slopes = both(ones)[1]
    assert np.abs(slopes).min() > 1e-3
    np.testing.assert_allclose(slopes, differences, rtol=2e-2)


def test_an_adaptive_solver_is_refused():
    with pytest.raises(InputError, match="solver = expm"):
        built("ntk_dfl", {})


@pytest.mark.parametrize("key", ["train.batch_size", "train.lrr", "privacy.clip"])
def test_only_floats_can_be_replaced(key):
    with pytest.raises(InputError, match="no float option"):
        built("fedavg", {})[0].with_options({key: 1.0})


@pytest.mark.parametrize("compiled_init", [False, True])
@pytest.mark.parametrize(("name", "devices"), [("dfedavg", 2), ("scaffold", 2), ("fedavg", 1)])
def test_stepping_by_hand_compiles_once(name, devices, compiled_init):
    method, federation = built(name, {"compute.differentiable": False, "compute.devices": devices})
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda *arguments: method.step(*arguments), n=1))
    state = (jax.jit(method.init) if compiled_init else method.init)(KEY, federation)
    for _ in range(3):
        state, _ = step(KEY, state, federation)
    assert step._cache_size() == 1
