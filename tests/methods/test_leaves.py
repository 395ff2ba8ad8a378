"""BatchNorm statistics, and leaves that are not float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import NormalisedCNN, assert_close, flat, run_tiny, slow

SGD = {"train.optimizer": "sgd", "train.lr": 0.05}


class Probe(nn.Module):
    """Its statistics are of the images alone, so no optimiser can have a say in them."""

    @nn.compact
    def __call__(self, x, train=False):
        steps = self.variable("batch_stats", "steps", jnp.zeros, (), jnp.int32)
        steps.value += train
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return nn.Dense(10, param_dtype=jnp.bfloat16)(x.reshape(len(x), -1))


@pytest.mark.parametrize("name", ["scaffold", "dfedavg", *slow("fedavgm", "feddyn", "elastic")])
def test_statistics_are_only_averaged_and_types_are_kept(name):
    result, fedavg = (run_tiny(SGD | {"method.name": n}, model=Probe()) for n in (name, "fedavg"))
    statistics = result.models["batch_stats"]
    assert_close(statistics["BatchNorm_0"], fedavg.models["batch_stats"]["BatchNorm_0"], 1e-5)
    assert statistics["steps"].dtype == jnp.int32
    assert result.models["params"]["Dense_0"]["kernel"].dtype == jnp.bfloat16
    assert result.summary["honest_mean"] > 0.3


@pytest.mark.parametrize("name", ["fedavg", "dfedavg"])
def test_local_statistics_stay_with_their_clients(name):
    result = run_tiny(SGD | {"method.name": name, "method.batch_stats": "local"}, model=Probe())
    alone = run_tiny(SGD | {"method.name": "local"}, model=Probe())
    found, wanted = (r.models["batch_stats"]["BatchNorm_0"] for r in (result, alone))
    assert_close(found, wanted, 1e-6)
    assert np.ptp(np.asarray(found["mean"])) > 1e-3


def test_bfloat16_training_follows_float32():
    settings = SGD | {"method.name": "lightyear"}
    full = run_tiny(settings, model=NormalisedCNN)
    half = run_tiny(settings | {"train.precision": "bfloat16"}, model=NormalisedCNN)
    assert {leaf.dtype for leaf in jax.tree.leaves(half.models)} == {jnp.dtype("float32")}
    assert (flat(half.models) != flat(full.models)).any()
    assert_close(half.models, full.models, 0.03)
