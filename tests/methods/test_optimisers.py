"""Optimisers at the server and on graphs, against NumPy."""

import numpy as np
import optax
import pytest

from lightyear_jax import InputError
from tests.helpers import assert_close
from tests.methods.toy import EPOCHS, LR, SGD, Toy, gradient, rows

LINE = {"topology.name": "line"}
SECOND_MOMENTS = {
    "adam": lambda v, square: 0.99 * v + 0.01 * square,
    "yogi": lambda v, square: v - 0.01 * square * np.sign(v - square),
    "adagrad": lambda v, square: v + square,
}


def mean_update(toy, round):
    start, after = toy.trained(round)
    return toy.sizes / toy.sizes.sum() @ (after - start)


@pytest.mark.parametrize("kind", SECOND_MOMENTS)
def test_reddis_optimisers(kind):
    own = {"server.optimizer": kind, "server.lr": 0.01}
    toy = Toy("fedavg", own) if kind == "adagrad" else Toy(f"fed{kind}")
    m = v = 0
    for round in range(3):
        update, beta = mean_update(toy, round), 0 if kind == "adagrad" else 0.9
        m, v = beta * m + (1 - beta) * update, SECOND_MOMENTS[kind](v, update**2)
        step = toy.models(round + 1)[0] - toy.models(round)[0]
        assert_close(step, 0.01 * m / (np.sqrt(v) + 1e-3), 1e-3)


def test_an_optimiser_of_optax_follows_any_rule():
    toy, velocity = Toy("median", {"server": {"lr": 0.5, "momentum": 0.8}}), 0
    for round in range(3):
        start, after = toy.trained(round)
        velocity = 0.8 * velocity + np.median(after - start, axis=0)
        assert_close(toy.models(round + 1)[0], start[0] + 0.5 * velocity, 1e-5)


@pytest.mark.parametrize("optimizer", ["lion", "optax:adam", optax.sign_sgd(0.01)])
def test_by_name_by_reference_or_built(optimizer):
    rate = {"server.lr": 0.01} if isinstance(optimizer, str) else {}
    toy = Toy("fedavg", {"server.optimizer": optimizer} | rate)
    assert_close(toy.models(1)[0] - toy.models(0)[0], 0.01 * np.sign(mean_update(toy, 0)), 1e-3)


def test_gradient_tracking_with_one_step_steps_and_then_mixes():
    toy = Toy("gradient_tracking", LINE, SGD | {"train.epochs": 1})

    def gradients(theta):
        return np.array([gradient(theta[k], *toy.train[k]) for k in range(5)])

    mixing, theta = toy.metropolis(), toy.models(0)
    y = gradients(theta)
    for round in range(3):
        theta, last = mixing @ (theta - LR * y), gradients(theta)
        y = mixing @ y + gradients(theta) - last
        assert_close(toy.models(round + 1), theta, 1e-5)
    assert toy.sent(0) == 2 * 8 * 4 * 51


def test_gradient_trackings_corrections_sum_to_zero_with_unequal_steps_and_absences():
    toy = Toy("gradient_tracking", LINE | {"network.dropout": 0.3}, SGD | {"train.batch_size": 8})
    corrections = rows(toy.states[3].per_client["memory"])
    assert np.abs(corrections.sum(0)).max() < 1e-5 * np.abs(corrections).max()


def test_quasi_global_momentum():
    toy, m = Toy("qg_momentum", LINE), np.zeros((5, 51))
    for round in range(3):
        start = toy.models(round)
        after = [toy.sgd(start[k], k, lambda w, own=own: 0.9 * own) for k, own in enumerate(m)]
        mixed = toy.metropolis() @ np.array(after)
        m = 0.9 * m + 0.1 * (start - mixed) / (EPOCHS * LR)
        assert_close(toy.models(round + 1), mixed, 1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dfedavg", {"server.lr": 0.5}, r"\[server\] has no meaning here: peers"),
        ("ntk_fl", {"server.optimizer": "adam"}, r"\[server\] has no meaning"),
        ("fedavg", {"server.optimizer": "adamm"}, "Did you mean adam"),
        ("fedavg", {"server.optimizer": "lbfgs"}, "server.optimizer = "),
        ("qg_momentum", {"train.optimizer": "adam"}, "only under plain SGD"),
        ("gradient_tracking", {"attack": {"name": "dissensus", "clients": 1}}, "two vectors"),
    ],
    ids=str,
)
def test_refusals(name, settings, message):
    with pytest.raises(InputError, match=message):
        Toy(name, settings, {})
