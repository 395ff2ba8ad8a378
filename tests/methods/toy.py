"""A tiny federation, run by the package and open to plain NumPy in float64.

Each client's training split fits in one batch, so the order of its samples does not matter.
"""

import jax
import numpy as np
from scipy.special import log_softmax, softmax

from lightyear_jax import build
from lightyear_jax.core import trees
from tests.helpers import flat

SHAPES = [(6,), (4, 6), (3,), (6, 3)]  # bias and kernel of the hidden layer, then of the head
CUTS = np.cumsum([np.prod(shape) for shape in SHAPES])[:-1]
HEAD = np.arange(CUTS[-1] + 18) >= CUTS[1]
LR, EPOCHS, ROUNDS, CLIENTS = 0.2, 2, 3, 5
SGD = {"train.optimizer": "sgd", "train.lr": LR, "train.epochs": EPOCHS, "train.batch_size": 32}
KEY = jax.random.key(0)


def toy_data():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(CLIENTS), [24, 30, 44, 36, 50])
    y = (rng.integers(2, size=len(site)) + site) % 3
    x = rng.normal(size=(len(site), 4)) + np.eye(4)[y] + 0.3 * site[:, None]
    return {"x": x, "y": y, "site": site}


def tensors(theta):
    return [part.reshape(shape) for part, shape in zip(np.split(theta, CUTS), SHAPES, strict=True)]


def features(theta, x):
    bias, kernel, _, _ = tensors(theta)
    return np.maximum(x @ kernel + bias, 0)


def logits(theta, x):
    _, _, bias, kernel = tensors(theta)
    return features(theta, x) @ kernel + bias


def pull_back(theta, x, cotangent):
    """Jᵀ cotangent, by hand."""
    hidden = features(theta, x)
    back = cotangent @ tensors(theta)[3].T * (hidden > 0)
    return flat([back.sum(0), x.T @ back, cotangent.sum(0), hidden.T @ cotangent])


def jacobian(theta, x):
    """[samples, classes, parameters]."""
    return np.array([[pull_back(theta, row[None], e[None]) for e in np.eye(3)] for row in x])


def loss(theta, x, y):
    return -log_softmax(logits(theta, x), axis=1)[np.arange(len(y)), y].mean()


def gradient(theta, x, y):
    return pull_back(theta, x, (softmax(logits(theta, x), axis=1) - np.eye(3)[y]) / len(y))


def rows(stack):
    """A stack of trees as [clients, parameters]."""
    leaves = [np.asarray(leaf, np.float64)[:CLIENTS] for leaf in jax.tree.leaves(stack)]
    return np.concatenate([leaf.reshape(CLIENTS, -1) for leaf in leaves], axis=1)


class Toy:
    """Runs `ROUNDS` rounds, and keeps every state and info."""

    def __init__(self, name, settings=(), train=SGD, rounds=ROUNDS):
        config = {"rounds": rounds, "method.name": name, "model.hidden": 6, "compute.devices": 1}
        self.method, self.federation = build(config | train | dict(settings), data=toy_data())
        self.train = self._split(self.federation.train)
        self.validation = self._split(self.federation.validation)
        self.sizes = np.array([len(y) for _, y in self.train])
        self.states, self.infos = [_init(self.method, self.federation)], []
        for _ in range(rounds):
            state, info = _step(self.method, self.states[-1], self.federation)
            self.states.append(state)
            self.infos.append(info)

    def models(self, round=-1):
        common, own = jax.device_get(self.method.model_parts(self.states[round]))
        common = jax.tree.map(lambda leaf: np.stack([leaf] * CLIENTS), common)
        return rows(trees.joined(own, common))

    def stepped(self, round, federation):
        """The state that would have followed `round` rounds, had the federation been another."""
        return _step(self.method, self.states[round], federation)[0]

    def over(self, network, round):
        """The state and info that would have followed `round` rounds on another network."""
        method = self.method.replace(pipeline=self.method.pipeline.replace(links=network))
        return _step(method, self.states[round], self.federation)

    def neighbours(self, round, client):
        graph = jax.device_get(self.federation.graph)
        index = round % len(graph.mask)
        return graph.neighbours[index, client][graph.mask[index, client]].tolist()

    def sgd(self, theta, client, extra=lambda w: 0, steps=EPOCHS, moving=True):
        for _ in range(steps):
            theta = theta - LR * moving * (gradient(theta, *self.train[client]) + extra(theta))
        return theta

    def trained(self, round, **how):
        """Each client's model before that round, and after its training."""
        start = self.models(round)
        return start, np.array([self.sgd(start[k], k, **how) for k in range(CLIENTS)])

    def sent(self, round):
        return int(self.infos[round]["bytes_sent"])

    def metropolis(self, round=0):
        heard = np.array([np.isin(range(CLIENTS), self.neighbours(round, k)) for k in range(5)])
        weights = heard / (1 + np.maximum.outer(heard.sum(1), heard.sum(1)))
        return weights + np.diag(1 - weights.sum(1))

    def _split(self, samples):
        s = jax.device_get(samples)
        x = (s.x[:, :, 0, 0].astype(np.float64) - s.mean[:, None]) / s.std[:, None]
        return [(x[k, : s.size[k]], s.y[k, : s.size[k]]) for k in range(CLIENTS)]


@jax.jit
def _init(method, federation):
    return method.init(KEY, federation)


@jax.jit
def _step(method, state, federation):
    return method.step(KEY, state, federation)
