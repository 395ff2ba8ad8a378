"""Each peer method against a plain NumPy loop."""

import numpy as np
import pytest
from scipy.special import softmax

from lightyear_jax.methods.peer.dispfl import erk_counts
from tests.helpers import assert_close
from tests.kernels.oracles import alignment
from tests.methods import toy as plain
from tests.methods.toy import CLIENTS, CUTS, EPOCHS, LR, ROUNDS, SGD, Toy, rows

ATTACKER = 1
ATTACK = {"attack.name": "sign_flip", "attack.clients": [ATTACKER]}
SPARSE = {"topology.name": "erdos_renyi", "topology.degree": 2, "topology.dynamic": True}


def check(toy, combine, train=None):
    """`combine(round, client, start, trained, {neighbour: what it sent})` gives the new model."""
    train = train or (lambda theta, client, round: toy.sgd(theta, client))
    signs = np.where(np.asarray(toy.federation.attackers), -1, 1)
    models = toy.models(0)
    for t in range(ROUNDS):
        trained = [train(models[i], i, t) for i in range(CLIENTS)]
        heard = [{j: signs[j] * trained[j] for j in toy.neighbours(t, i)} for i in range(CLIENTS)]
        models = np.array([combine(t, i, models[i], trained[i], heard[i]) for i in range(CLIENTS)])
        assert_close(toy.models(t + 1), models, 1e-5)


def damped(t, own, chosen):
    return own + 0.95**t * sum(theirs - own for theirs in chosen) / (len(chosen) + 1)


def mean(t, i, start, own, heard):
    return np.mean([own, *heard.values()], axis=0)


def kernel_score(a, b, x, y):
    heads = (plain.jacobian(theta, x)[..., CUTS[1] :] for theta in (a, b))
    return alignment(*(np.einsum("mcp,ncp->mn", j, j) for j in heads))


def calibration_score(a, b, x, y):
    def profile(theta):
        p = softmax(plain.logits(theta, x), axis=1)
        confidence, correct = p.max(1), p.argmax(1) == y
        bins = np.ceil(15 * confidence)
        gaps = [abs((correct - confidence)[bins == index].sum()) for index in set(bins)]
        return np.array([correct.mean(), sum(gaps) / len(y), confidence.mean()])

    return np.maximum(0, 1 - abs(profile(a) - profile(b))).mean()


def cosine_score(a, b, x, y):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("settings", "score", "tau"),
    [
        ({}, kernel_score, 0.9),
        ({"method.aggregation": "paper", **SPARSE}, kernel_score, 0.9),
        ({"method.score": "calibration"}, calibration_score, 0.9),
        ({"method.score": "cosine"}, cosine_score, 0.6),
    ],
)
def test_lightyear(settings, score, tau):
    toy, verdicts = Toy("lightyear", ATTACK | settings | {"method.tau": tau}), set()

    def combine(t, i, start, own, heard):
        scores = np.array([score(own, theirs, *toy.validation[i]) for theirs in heard.values()])
        np.testing.assert_allclose(toy.infos[t]["scores"][i, : len(heard)], scores, atol=1e-4)
        verdicts.update(scores >= tau)
        chosen = [theirs for theirs, s in zip(heard.values(), scores, strict=True) if s >= tau]
        if chosen and "method.aggregation" in settings:
            return start + 0.95**t * (np.mean(chosen, axis=0) - start)
        return damped(t, own, chosen)

    check(toy, combine)
    assert verdicts == {True, False}


def test_oracle():
    def combine(t, i, start, own, heard):
        return damped(t, own, [theirs for j, theirs in heard.items() if j != ATTACKER])

    check(Toy("oracle", ATTACK), combine)


def test_local_sends_nothing_and_keeps_its_optimiser_state():
    toy = Toy("local", {"train.optimizer": "adam", "train.lr": 0.01, "train.weight_decay": 0.1})
    for client, theta in enumerate(toy.models(0)):
        m = v = 0
        for n in range(1, ROUNDS * EPOCHS + 1):
            g = plain.gradient(theta, *toy.train[client]) + 0.1 * theta
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            theta = theta - 0.01 * m / (1 - 0.9**n) / (np.sqrt(v / (1 - 0.999**n)) + 1e-8)
        assert_close(toy.models()[client], theta, 1e-5)
    assert int(toy.infos[0]["bytes_sent"]) == 0


def test_dfedavg():
    toy = Toy("dfedavg", ATTACK | SPARSE)
    check(toy, mean)
    links = sum(len(toy.neighbours(0, i)) for i in range(CLIENTS))
    assert int(toy.infos[0]["bytes_sent"]) == links * 51 * 4


def test_dfedavg_by_size():
    toy = Toy("dfedavg", {"method.weighting": "size", "topology.name": "star"})

    def combine(t, i, start, own, heard):
        return np.average([own, *heard.values()], axis=0, weights=toy.sizes[[i, *heard]])

    check(toy, combine)


def test_dfedavg_quantised():
    toy = Toy("dfedavg", {"method.bits": 3})

    def received(tensor):
        levels = np.linspace(tensor.min(), tensor.max(), 8)
        return levels[np.abs(tensor[:, None] - levels).argmin(1)]

    def combine(t, i, start, own, heard):
        decoded = [np.concatenate(list(map(received, np.split(m, CUTS)))) for m in heard.values()]
        return np.mean([own, *decoded], axis=0)

    check(toy, combine)
    assert int(toy.infos[0]["bytes_sent"]) == 20 * (3 + 9 + 2 + 7 + 4 * 8)


def test_dfedavgm_starts_its_momentum_anew_each_round():
    toy = Toy("dfedavgm")

    def train(theta, client, round):
        velocity = 0
        for _ in range(EPOCHS):
            velocity = 0.9 * velocity + plain.gradient(theta, *toy.train[client])
            theta = theta - LR * velocity
        return theta

    check(toy, mean, train)


def test_dfedsam():
    toy = Toy("dfedsam", {"method.rho": 0.3})

    def train(theta, client, round):
        velocity = 0
        for _ in range(EPOCHS):
            g = plain.gradient(theta, *toy.train[client])
            probe = theta + 0.3 * theta**2 * g / np.linalg.norm(abs(theta) * g)
            velocity = 0.99 * velocity + plain.gradient(probe, *toy.train[client]) + 5e-4 * theta
            theta = theta - LR * 0.95**round * velocity
        return theta

    check(toy, mean, train)


def metropolis(toy, t, i, j):
    return 1 / (1 + max(len(toy.neighbours(t, i)), len(toy.neighbours(t, j))))


def test_dpsgd_as_tabled():
    check(Toy("dpsgd", {"topology.name": "ring"}), mean)


def test_the_original_dpsgd():
    settings = {"method.form": "original", "method.weighting": "metropolis", **SPARSE}
    toy = Toy("dpsgd", settings, SGD | {"train.epochs": 1})
    for t in range(ROUNDS):
        before = toy.models(t)
        for i, theta in enumerate(before):
            pull = sum(metropolis(toy, t, i, j) * (before[j] - theta) for j in toy.neighbours(t, i))
            assert_close(toy.models(t + 1)[i], toy.sgd(theta, i, steps=1) + pull, 1e-5)


def test_balance():
    toy, counts = Toy("balance", ATTACK | {"method.radius": 0.12}), set()

    def combine(t, i, start, own, heard):
        reach = 0.12 * np.exp(-t / ROUNDS) * np.linalg.norm(own)
        near = [theirs for theirs in heard.values() if np.linalg.norm(theirs - own) <= reach]
        counts.add(len(near))
        return (own + np.mean(near, axis=0)) / 2 if near else own

    check(toy, combine)
    assert {0} < counts


@pytest.mark.parametrize("radius", [None, 0.2])
def test_scclip(radius):
    toy = Toy("scclip", ATTACK | {"method.radius": radius, "topology.name": "star"})

    def combine(t, i, start, own, heard):
        distances = {j: np.linalg.norm(theirs - own) for j, theirs in heard.items()}
        r = radius or sorted(distances.values())[-2:][0]
        pulls = (
            metropolis(toy, t, i, j) * min(1, r / distances[j]) * (heard[j] - own) for j in heard
        )
        return own + sum(pulls)

    check(toy, combine)


def test_dispfl():
    toy = Toy("dispfl", {"topology.name": "ring", "train.weight_decay": 0, "train.lr_decay": 1})

    def train(theta, mask, client, t):
        theta = theta * mask
        for _ in range(EPOCHS):
            theta = theta - LR * mask * plain.gradient(theta, *toy.train[client])
        slopes, moved = plain.gradient(theta, *toy.train[client]), mask.copy()
        for w, g, m in zip(*(np.split(a, CUTS) for a in (theta, slopes, moved)), strict=True):
            share = round((1 + np.cos(np.pi * t / ROUNDS)) / 4, 6)
            count = 0 if m.all() else int(np.ceil(share * m.sum()))
            ranked = np.argsort(np.where(m, -abs(w), 1), kind="stable")
            m[ranked[m.sum() - count :]] = False
            m[np.argsort(np.where(m, 1, -abs(g)), kind="stable")[:count]] = True
        return theta * moved, moved

    for t in range(ROUNDS):
        masks = rows(toy.states[t].per_client["memory"]).astype(bool)
        results = [train(toy.models(t)[i], masks[i], i, t) for i in range(CLIENTS)]
        sent, moved = map(np.array, zip(*results, strict=True))
        assert (moved.sum(1) == masks.sum(1)).all()
        assert (moved != masks).any()
        for i in range(CLIENTS):
            group = [i, *toy.neighbours(t, i)]
            wanted = moved[i] * sent[group].sum(0) / np.maximum(moved[group].sum(0), 1)
            assert_close(toy.models(t + 1)[i], wanted, 1e-5)


def test_erk_keeps_small_tensors_whole_and_shares_the_rest_by_their_sides():
    # The bias takes 10 of 1,305 weights. The kernels share the rest as 100 + 20 to 20 + 30.
    tensors = [np.zeros(shape) for shape in [(100, 20), (20, 30), (10,)]]
    assert erk_counts(tensors, 0.5) == [914, 381, 10]


def test_ubar():
    toy, outcomes = Toy("ubar", ATTACK | {"method.honest_share": 0.5}), set()

    def combine(t, i, start, own, heard):
        nearest = sorted(heard.values(), key=lambda theirs: np.linalg.norm(theirs - own))[:2]
        losses = np.array([plain.loss(theta, *toy.train[i]) for theta in [own, *nearest]])
        better = [
            theirs for theirs, loss in zip(nearest, losses[1:], strict=True) if loss <= losses[0]
        ]
        outcomes.add(bool(better))
        return (own + np.mean(better or [nearest[losses[1:].argmin()]], axis=0)) / 2

    check(toy, combine)
    assert False in outcomes


@pytest.mark.parametrize("graph", [{}, SPARSE], ids=["complete", "sparse"])
def test_cs_plus(graph):
    toy = Toy("cs_plus", ATTACK | graph | {"method.f": 1})

    def combine(t, i, start, own, heard):
        weights = {j: 1 / (1 + max(len(heard), len(toy.neighbours(t, j)))) for j in heard}
        lengths = {j: np.linalg.norm(theirs - own) for j, theirs in heard.items()}
        total = radius = 0
        for j in sorted(heard, key=lengths.get, reverse=True):
            total += weights[j]
            if total >= 2 * max(weights.values()) - 1e-9:
                radius = lengths[j]
                break
        return own + sum(weights[j] * (heard[j] - own) * min(1, radius / lengths[j]) for j in heard)

    check(toy, combine)
