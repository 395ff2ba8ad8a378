"""Steps in place of epochs, an amount for each client, and FedNova's correction."""

import numpy as np
import pytest

from lightyear_jax import InputError, build
from tests.helpers import assert_close, slow
from tests.links.test_clock import seconds
from tests.methods.toy import LR, SGD, Toy, gradient, toy_data

AMOUNTS = [1, 4, 2, 7, 3]
PLAIN = {key: value for key, value in SGD.items() if key != "train.epochs"}


def test_steps_go_through_the_batches_of_the_epochs():
    small = PLAIN | {"train.batch_size": 8, "train.optimizer": "adam"}
    epochs = Toy("local", {"train.epochs": 2}, small)
    steps = (2 * -(-epochs.sizes // 8)).tolist()
    assert_close(Toy("local", {"train.steps": steps}, small).models(), epochs.models(), 1e-6)


@pytest.mark.parametrize("path", ["cpu", "accelerator"])
@pytest.mark.parametrize("key", ["train.epochs", *slow("train.steps")])
def test_each_client_does_its_own_amount(key, path):
    toy = Toy("fedavg", {key: AMOUNTS, "compute.path": path, "method.clients_per_round": 3}, PLAIN)
    for round, info in enumerate(toy.infos):
        ids, theta = np.asarray(info["cohort"]), toy.models(round)[0]
        after = [toy.sgd(theta, k, steps=AMOUNTS[k]) for k in ids]
        assert_close(toy.models(round + 1)[0], np.average(after, 0, toy.sizes[ids]), 1e-5)


def test_the_clock_counts_the_samples_of_those_steps():
    toy = Toy(
        "local", {"train.steps": 5, "clock.samples_per_second": 1}, PLAIN | {"train.batch_size": 8}
    )
    assert toy.sizes.tolist() == [12, 15, 22, 18, 25]
    assert seconds(toy) == max(12 + 12 + 8, 15 + 15 + 8, 22 + 16, 18 + 16, 25 + 8)


@pytest.mark.parametrize(("beta", "mu"), [(0, 0), (0.6, 0), (0, 0.5)])
def test_fednova(beta, mu):
    def descended(theta, slope, steps):
        start, velocity = theta, 0
        for _ in range(steps):
            velocity = beta * velocity + slope(theta) + mu * (theta - start)
            theta = theta - LR * velocity
        return theta - start

    toy = Toy(
        "fednova", {"train.steps": AMOUNTS, "train.momentum": beta, "train.proximal": mu}, PLAIN
    )
    theta, shares = toy.models(0)[0], toy.sizes / toy.sizes.sum()
    lengths = np.array([descended(0, lambda _: -1, steps) / LR for steps in AMOUNTS])
    updates = [
        descended(theta, lambda w, split=split: gradient(w, *split), steps)
        for split, steps in zip(toy.train, AMOUNTS, strict=True)
    ]
    effective = shares @ (AMOUNTS if mu else lengths)
    assert_close(toy.models(1)[0], theta + effective * (shares / lengths) @ updates, 1e-5)


def test_fednova_refuses_a_pull_beside_momentum():
    train = {"momentum": 0.5, "proximal": 0.1}
    with pytest.raises(InputError, match="only under plain SGD"):
        build({"method.name": "fednova", "train": train}, data=toy_data())


def test_gradient_tracking_divides_by_each_peers_own_steps():
    toy = Toy("gradient_tracking", {"train.epochs": AMOUNTS}, PLAIN, rounds=2)
    weights, spans, corrections = (
        toy.metropolis(),
        LR * np.array(AMOUNTS)[:, None],
        np.zeros((5, 1)),
    )
    for round in range(2):
        start = toy.models(round)
        after = np.array(
            [toy.sgd(start[k], k, lambda _, c=corrections[k]: c, AMOUNTS[k]) for k in range(5)]
        )
        corrections = corrections + (weights - np.eye(5)) @ ((start - after) / spans)
        assert_close(toy.models(round + 1), weights @ after, 1e-5)
