"""Optimisers, schedules, penalties, and the functions that a user may bring."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from lightyear_jax import InputError, build, load, run
from lightyear_jax.config import loading, parsing
from lightyear_jax.data.dataset import IGNORED
from lightyear_jax.host.plugins import Own
from lightyear_jax.methods import ServerRule
from lightyear_jax.training import losses, optimizers
from lightyear_jax.training.options import TrainOptions
from lightyear_jax.training.trainer import Trainer
from tests.helpers import TINY, assert_close, flat, run_tiny, small_images
from tests.methods import toy as plain
from tests.methods.toy import Toy

PARTS = """
import numpy as np
import optax

def optimizer(learning_rate):
    return optax.sgd(2 * learning_rate)

def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels) / 2

def hits(logits, labels):
    return logits.argmax(-1) == labels

def share(logits, labels, real):
    return (hits(logits, labels) & real).sum() / real.sum()

def by_parity(labels, clients, rng):
    return [np.flatnonzero(labels % clients == client) for client in range(clients)]
"""


def rates(rounds, **options):
    options = TrainOptions(lr=1.0, **options)
    return [float(Trainer(options, None, rounds=rounds).learning_rate(t)) for t in range(rounds)]


def test_schedules():
    assert rates(3, schedule="cosine") == pytest.approx([1, 0.75, 0.25])
    assert rates(5, schedule="cosine", warmup=3) == pytest.approx([0.25, 0.5, 0.75, 1, 0.5])
    assert rates(5, schedule="step", step_rounds=2) == pytest.approx([1, 1, 0.1, 0.1, 0.01])
    assert rates(3, lr_decay=0.5, warmup=1) == pytest.approx([0.5, 0.5, 0.25])
    own = Own.of(optax.linear_schedule(4.0, 0.0, 4), "train.schedule")
    assert rates(3, schedule=own) == pytest.approx([4, 3, 2])


def test_a_round_follows_the_schedule_and_the_proximal_pull_under_any_rule():
    toy = Toy("median", {"train.schedule": "cosine", "train.proximal": 0.7})
    start, after = toy.models(2)[0], []
    for data in toy.train:
        theta = start
        for _ in range(plain.EPOCHS):
            theta = theta - plain.LR / 4 * (plain.gradient(theta, *data) + 0.7 * (theta - start))
        after.append(theta)
    assert_close(toy.models(3)[0] - start, np.median(after, axis=0) - start, 1e-4)


def test_a_cosine_runs_length_is_part_of_its_identity_and_zeros_are_not():
    def digest(settings):
        return loading.load(parsing.load(settings, data=small_images())).digest

    cosine = {"train.schedule": "cosine"}
    assert digest(cosine | {"rounds": 3}) != digest(cosine | {"rounds": 4})
    neutral = {"proximal": 0.0, "label_smoothing": 0, "warmup": 0, "schedule": "constant"}
    assert digest({"train": neutral, "rounds": 4}) == digest({})


@pytest.mark.parametrize("name", ["cross_entropy", "focal"])
def test_label_smoothing(name):
    logits, y = np.random.default_rng(0).normal(size=(6, 4)), np.arange(6) % 4
    log_p = log_softmax(logits, axis=1)
    wanted = -((0.8 * np.eye(4)[y] + 0.2 / 4) * log_p).sum(1)
    wanted *= (1 - np.exp(log_p[np.arange(6), y])) ** 2 if name == "focal" else 1
    found = losses.per_image(logits, y, None, TrainOptions(loss=name, label_smoothing=0.2))
    assert_close(found, wanted, 1e-6)


def test_an_own_loss_of_pixels_is_weighted_and_skips_the_ignored():
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(2, 3, 4, 3)).astype("f4"), rng.integers(3, size=(2, 3, 4))
    y[:, 0] = IGNORED
    own = Own.of(optax.softmax_cross_entropy_with_integer_labels, "train.loss")

    def both(loss):
        options, weights = TrainOptions(loss=loss), jnp.arange(1, 4)
        return jax.jit(
            jax.value_and_grad(lambda z: losses.per_image(z, y, weights, options).sum())
        )(logits)

    assert_close(both(own), both("cross_entropy"), 1e-6)


def test_every_named_optimiser_steps_or_is_refused():
    refused = set()
    for name in optimizers.named():
        try:
            with jax.numpy_rank_promotion("allow"):
                optimizers.check(name, jnp.ones((3, 2)))
        except InputError:
            refused.add(name)
    assert {"yogi", "lamb", "adafactor", "muon", "noisy_sgd"} <= optimizers.named().keys() - refused
    assert "lbfgs" in refused


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        (
            {"optimizer": "yogi", "weight_decay": 0.1},
            optax.chain(optax.add_decayed_weights(0.1), optax.yogi(0.2)),
        ),
        (
            {"optimizer": "LARS", "momentum": 0, "weight_decay": 0.1},
            optax.lars(0.2, 0.1, momentum=0),
        ),
        ({"optimizer": "nadamw"}, optax.nadamw(0.2, weight_decay=0)),
        ({"optimizer": optax.adam(0.5), "lr": None}, optax.adam(0.5)),
    ],
)
def test_keys_reach_the_optimiser(keys, wanted):
    found = build(TINY | {"train": {"lr": 0.2} | keys}, data=small_images())[0].trainer._optimizer(
        0
    )

    @jax.jit
    def steps(params):
        def of(optimizer):
            state = optimizer.update(params**2, optimizer.init(params), params)[1]
            return optimizer.update(1 - params, state, params)[0]

        return of(found), of(wanted)

    assert_close(*steps(jnp.arange(1.0, 4)), 1e-6)


def test_noisy_sgd_draws_each_clients_own_noise_and_resumes(tmp_path):
    settings = {"method.name": "local", "train.optimizer": "noisy_sgd", "train.lr": 0.1}
    run_tiny(settings | {"rounds": 1}, tmp_path)
    models = run_tiny(settings, tmp_path).models
    assert_close(models, run_tiny(settings).models, 0)
    toy = Toy("local", {"train.optimizer": "noisy_sgd", "train.epochs": 1})
    noise = [toy.models(1)[k] - toy.sgd(toy.models(0)[k], k, steps=1) for k in range(2)]
    assert np.std(noise[0] - noise[1]) > np.std(noise[0]) > 0.01


class Wander(ServerRule):
    def new_server_memory(self, params, clients):
        return jnp.zeros((clients, 51))

    def train(self, client):
        return client.fit(transform=lambda grads, key: optax.tree.random_like(key, grads))

    def weigh(self, cohort):
        return jax.random.uniform(cohort.key, cohort.ids.shape)

    def update(self, cohort, weights):
        return self.aggregate(cohort.updates, weights), cohort.matrix(cohort.updates)


def test_a_transform_and_a_cohort_get_fresh_keys():
    toy = Toy(Wander, {"train.epochs": 4})
    updates = np.concatenate([state.shared["memory"] for state in toy.states[1:]])
    assert updates.std() == pytest.approx(plain.LR * 4**0.5, rel=0.1), "steps are independent"
    assert np.abs(np.corrcoef(updates) - np.eye(15)).max() < 0.6, "so are clients and rounds"
    assert len(set(flat([info["weights"] for info in toy.infos]))) == 15


def test_own_functions_from_a_file(lightyear, tiny_file):
    folder = tiny_file.parent
    (folder / "parts.py").write_text(PARTS)
    own = {
        "train.optimizer": "optimizer",
        "train.loss": "loss",
        "eval.metric": "hits",
        "data.partition": "by_parity",
    }
    text = tiny_file.read_text().replace('"data.partition" = "iid"\n', "")
    text += "".join(f'"{key}" = "parts.py:{name}"\n' for key, name in own.items())
    tiny_file.write_text(text + '"eval.also" = ["parts.py:share", "accuracy"]\n')
    words = ["train.lr=0.05", "method.name=fedavg", "--out", folder / "out"]
    status, output, _ = lightyear("run", tiny_file, *words)
    assert (status, "hits: honest_mean" in output) == (0, True)
    result = load(folder / "out")
    for key in ("per_client", "global", "validation_mean"):
        scores = [result.summary[prefix + key] for prefix in ("", "share_", "accuracy_")]
        assert scores[0] == pytest.approx(scores[1]) == scores[2]
    mixes = np.array(result._description["class_mix"])
    assert [np.flatnonzero(mix).tolist() for mix in mixes] == [[k, k + 5] for k in range(5)]

    built_in = {"train.optimizer": "sgd", "train.lr": 0.05, "method.name": "fedavg"}
    same = run_tiny(built_in | {"data.partition": f"{folder / 'parts.py'}:by_parity"})
    assert_close(result.models, same.models, 1e-5)

    assert run(folder / "out" / "config.toml", folder / "out").metrics == result.metrics
    (folder / "parts.py").write_text(PARTS.replace("/ 2", "/ 3"))
    status, _, errors = lightyear("run", tiny_file, *words)
    assert (status, "train.loss: loss in file" in errors) == (2, True)


def test_a_function_that_reads_a_changed_value_is_traced_and_identified_anew(tmp_path):
    factor = 1.0

    def loss(logits, labels):
        return factor * optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    settings = {"method.name": "fedavg", "train.optimizer": "sgd", "train.loss": loss, "rounds": 1}
    first, factor = run_tiny(settings, tmp_path), 2.0
    assert (flat(run_tiny(settings).models) != flat(first.models)).any()
    with pytest.raises(InputError, match=r"train\.loss's code, or a value that it reads"):
        run_tiny(settings, tmp_path)
    with pytest.raises(InputError, match=r"train\.loss came from Python"):
        run(tmp_path / "config.toml", tmp_path, data=small_images())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.optimizer", "lbfgs", "cannot take a step"),
        ("train.optimizer", lambda rate: rate, "cannot take a step"),
        ("train.optimizer", lambda: optax.sgd(1), r"function of \(learning_rate\)"),
        ("train.schedule", lambda round: jnp.ones(2), "one learning rate a round"),
        ("train.schedule", "cosin", "one of constant, cosine, step or file.py:function"),
        ("train.loss", lambda logits, labels: logits.mean(), "leave the mean to us"),
        ("train.loss", lambda logits, labels: logits.mean(0), "a value for each sample"),
        ("eval.metric", lambda logits, labels: logits.mean(), "leave the mean to us"),
        ("eval.metric", lambda logits, labels, real: labels, "must return one number"),
        ("eval.metric", lambda logits, labels: np.argmax(np.array(logits), 1), "jax.numpy"),
        ("train.loss", "optax:softmax_cross_entropy", r"is given \(11, 10\) and \(11,\)"),
        ("eval.also", [lambda a, b: b, lambda a, b: -b], "have one name"),
        ("data.partition", lambda labels, n, rng: labels % n, "a list of 5 arrays"),
        ("data.partition", lambda labels, n, rng: [labels == k for k in range(n)], "whole numbers"),
        ("data.partition", lambda labels, n, rng: [[0, k - 1] for k in range(n)], "client 0's"),
        ("data.partition", lambda labels, n, rng: [[0], [], [1], [2], [3]], "Client 1 has no"),
    ],
)
def test_refusals(key, value, message):
    with pytest.raises(InputError, match=message):
        build(TINY | {key: value}, data=small_images())
