"""Mathematical facts that tie methods to each other."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax import run
from tests.helpers import assert_close, flat, run_tiny

SGD = {"train.optimizer": "sgd", "train.lr": 0.05}


@pytest.mark.parametrize(
    "same", [{"method.name": "fedprox", "method.mu": 0}, {"method.name": "dfedavg"}]
)
def test_is_fedavg(same):
    fedavg = run_tiny(SGD | {"method.name": "fedavg"})
    assert_close(run_tiny(SGD | same).models, fedavg.models, 1e-5)


class Quadratic(nn.Module):
    """On the sample (a, b), the cross-entropy of class 0 is 1 + a (w − b)²/2."""

    @nn.compact
    def __call__(self, x):
        w = self.param("w", nn.initializers.zeros, ())
        loss = 1 + x[:, 0, 0, 0] * (w - x[:, 0, 0, 1]) ** 2 / 2
        return jnp.stack([-loss, jnp.log(-jnp.expm1(-loss))], axis=1)


@pytest.mark.parametrize("name", ["scaffold", "feddyn", "fedavg"])
def test_heterogeneous_quadratics(name):
    a, b = np.array([0.5, 1.0, 4.0]), np.array([-2.0, 0.5, 1.0])
    x = np.stack([a, b], axis=1)
    data = {"x": x, "y": [0, 0, 0], "site": [0, 1, 2], "x_test": x[:1], "y_test": [1]}
    config = SGD | {
        "rounds": 150,
        "data": {"mean": 0.0, "std": 1.0, "split": [1, 0, 0]},
        "method": {"name": name, "alpha": 1.0 if name == "feddyn" else None},
        "train.epochs": 20,
        "eval.every": 150,
        "compute.devices": 1,
    }
    (found,) = flat(run(config, model=Quadratic(), data=data).global_model)
    optimum = a @ b / a.sum()
    if name == "fedavg":
        pull = 1 - (1 - 0.05 * a) ** 20
        assert found == pytest.approx(pull @ b / pull.sum(), abs=1e-4)
        assert abs(found - optimum) > 0.3
    else:
        assert found == pytest.approx(optimum, abs=1e-4)
