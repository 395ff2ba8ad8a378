"""Fed3R, against ridge regression on the pooled data in float64."""

from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest

from lightyear_jax import InputError, build, run
from lightyear_jax.methods.server import fed3r
from tests.helpers import slow, small_images

ALL = {"method.name": "fed3r", "rounds": 1, "data.split": [1, 0, 0], "compute.devices": 1}
ALL |= {"data.mean": 0.3, "data.std": 0.3, "eval.details": False}


def ridge(result, data, strength=0.01):
    layer = jax.device_get(result.global_model["params"]["Dense_0"])
    x = np.float64(result.standardised(data["x"])).reshape(len(data["x"]), -1)
    z = np.maximum(x @ layer["kernel"] + layer["bias"], 0)
    y = np.eye(data["y"].max() + 1)[data["y"]]
    weights = np.linalg.solve(z.T @ z + strength * np.eye(z.shape[1]), z.T @ y)
    return weights / np.linalg.norm(weights, axis=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.frozen": "Dense_0", "data.alpha": 0.3, "method.clients_per_round": 3, "rounds": 30},
        *slow({"data.partition": "iid"}, {"network.dropout": 0.5, "rounds": 20}),
    ],
    ids=str,
)
def test_the_head_is_that_of_the_pooled_data_and_each_client_sends_once(settings):
    with mock.patch.object(fed3r, "_ROWS_AT_ONCE", 150):
        result = run(ALL | {"model.hidden": 24} | settings, data=small_images())
    head = result.global_model["params"]["head"]
    np.testing.assert_allclose(head["kernel"], ridge(result, small_images()), atol=1e-4)
    assert not head["bias"].any()
    down = 24 * 10 + 10 + (49 * 24 + 24) * ("model.frozen" not in settings)
    up = 24 * 25 // 2 + 24 * 10
    assert sum(line["bytes_sent"] for line in result.metrics) == 8 * 4 * (down + up)


def test_more_features_than_samples_are_solved_in_float32():
    data = {key: small_images()[key][:200] for key in "xy"}
    result = run(ALL | {"model.hidden": 512, "data.partition": "iid"}, data=data)
    wanted = ridge(result, data)
    error = result.global_model["params"]["head"]["kernel"] - wanted
    assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(wanted)


def test_one_logit_is_the_difference_of_two_columns():
    class Sigmoid(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.relu(nn.Dense(9)(x.reshape(len(x), -1)))
            return nn.Dense(1)(hidden)

    data = {"x": small_images()["x"], "y": small_images()["y"] % 2}
    result = run(ALL | {"data.partition": "iid", "method.ridge": 30.0}, data=data, model=Sigmoid())
    wanted = np.diff(ridge(result, data, 30), axis=1)
    np.testing.assert_allclose(
        result.global_model["params"]["Dense_1"]["kernel"], wanted, atol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.frozen": "head"}, "ends in one dense layer"),
        ({"model.personal": "Dense_0"}, "unset model.personal"),
        ({"attack.name": "sign_flip", "attack.clients": 1}, "no weights"),
        ({"privacy.clip": 1.0, "privacy.noise": 1.0}, "no weights"),
    ],
)
def test_what_it_cannot_honour_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build(ALL | settings, data=small_images())
