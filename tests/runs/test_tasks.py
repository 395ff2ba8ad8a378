"""Each task and kind of input, from its data to its predictions."""

import flax.linen as nn
import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from lightyear_jax import InputError, load, run
from tests.helpers import slow_but

RNG = np.random.default_rng(0)
X = RNG.normal(size=(500, 6)).astype("f4")
FLAGS = X[:, :3] + 0.3 * X[:, 3:] > 0.3
AMOUNTS = np.column_stack([1000 + 200 * X[:, 0], X[:, 1] / 100])
TOKENS = RNG.integers(5, size=(500, 4))
CUBES = RNG.random((100, 2, 2, 2)).repeat(2, 1).repeat(2, 2).repeat(2, 3) > 0.7
VOLUMES = (150 * CUBES + RNG.integers(60, size=CUBES.shape)).astype("u1")[..., None]
CNN = {"model.name": "cnn", "model.channels": [4], "model.hidden": 8, "model.dropout": 0.0}


def auroc(flags, scores):
    pairs = zip(flags.T, scores.T, strict=True)
    return np.mean([mannwhitneyu(s[f], s[~f])[0] / f.sum() / (~f).sum() for f, s in pairs])


def accuracy(y, logits):
    return np.mean(logits.argmax(-1) == y)


# The data, the settings, the default metric's oracle, and the range of a model that has learnt.
TASKS = {
    "multilabel": (X, FLAGS, {"model.hidden": 8}, auroc, (0.95, 1)),
    "regression": (X, AMOUNTS, {"model.hidden": 8}, lambda y, f: np.abs(y - f).mean(), (0, 20)),
    "tokens": (
        TOKENS,
        TOKENS[:, -2],
        {"model.name": "lstm", "model.hidden": 8},
        accuracy,
        (0.8, 1),
    ),
    "volumes": (VOLUMES, 1 * (CUBES.mean((1, 2, 3)) > 0.3), CNN, accuracy, (0.8, 1)),
    "volume masks": (
        *(VOLUMES, CUBES.astype("u1")),
        {"model.name": "unet", "model.width": 4, "model.depth": 1, "eval.metric": "accuracy"},
        *(accuracy, (0.9, 1)),
    ),
}
BASE = {"rounds": 8, "data.clients": 2, "data.partition": "iid", "compute.devices": 1}
BASE |= {"train.lr": 0.03, "train.batch_size": 8, "eval.every": 8}


def split(x, y):
    cut = len(x) * 4 // 5
    return {"x": x[:cut], "y": y[:cut], "x_test": x[cut:], "y_test": y[cut:]}


PAIRS = [(task, method) for task in TASKS for method in ("fedavg", "lightyear_guarded")]
SLOW = [
    ("tokens", "lightyear_guarded"),
    ("volumes", "lightyear_guarded"),
    ("volume masks", "fedavg"),
]


@pytest.mark.end_to_end
@pytest.mark.parametrize("pair", slow_but([p for p in PAIRS if p not in SLOW], PAIRS), ids="-".join)
def test_it_learns_and_its_score_is_that_of_its_predictions(tmp_path, pair):
    task, method = pair
    x, y, settings, oracle, (low, high) = TASKS[task]
    data, out = split(x, y), tmp_path if method == "fedavg" else None
    result = run(BASE | settings | {"method.name": method}, out, data=data)
    assert low <= result.summary["honest_mean"] <= high
    outputs = (load(out) if out else result).predict(data["x_test"])
    assert result.summary["global"] == pytest.approx(oracle(data["y_test"], outputs), rel=1e-4)
    if task.startswith("volume"):
        np.testing.assert_allclose(result.predict(x[-1, ..., 0]), outputs[-1:], atol=1e-4)


def test_the_errors_of_a_regression_are_in_its_own_units():
    settings = {"method.name": "fedavg", "model.hidden": 8, "eval.also": ["rmse", "r2"]}
    result = run(BASE | settings, data=(data := split(X, AMOUNTS)))
    squared = np.square(result.predict(data["x_test"]) - data["y_test"]).mean(0)
    assert result.summary["rmse_global"] == pytest.approx(np.sqrt(squared).mean(), rel=1e-3)
    assert result.summary["r2_global"] == pytest.approx(
        1 - np.mean(squared / data["y_test"].var(0)), 1e-3
    )
    assert result.summary["honest_worst"] == max(result.summary["per_client"])


class Embedding(nn.Module):
    num_classes: int
    vocab_size: int

    @nn.compact
    def __call__(self, x):
        assert x.dtype == np.int32
        return nn.Dense(self.num_classes)(nn.Embed(self.vocab_size, 4)(x).reshape(len(x), -1))


def test_tokens_reach_a_users_model_as_integers():
    result = run(
        BASE | {"method.name": "fedavg"}, data=split(TOKENS, TOKENS[:, 0]), model=Embedding
    )
    assert result.summary["global"] == 1
    for wrong in (TOKENS + 1, TOKENS[:, :3], TOKENS / 2):
        with pytest.raises(InputError, match="rows of 4 tokens, from 0 to 4"):
            result.predict(wrong)


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (
            "regression",
            {"method.name": "ntk_dfl", "topology.name": "complete"},
            "NTK methods train",
        ),
        ("regression", {"eval.metric": "accuracy"}, "accuracy does not apply"),
        ("regression", {"train.class_weights": "balanced"}, "no classes to weight"),
        ("multilabel", {"train.loss": "huber"}, "huber needs regression targets"),
        (
            "multilabel",
            {"attack.name": "backdoor", "attack.clients": 1},
            "backdoor needs one class",
        ),
        ("tokens", {"data.tokens": True, "model.name": "mlp"}, "tokens, which mlp cannot read"),
        ("volume masks", {"model.name": "resnet18", "model.depth": None}, "resnet18 cannot read"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(task, settings, message):
    x, y, own, *_ = TASKS[task]
    with pytest.raises(InputError, match=message):
        run(BASE | own | settings, data=split(x, y))
