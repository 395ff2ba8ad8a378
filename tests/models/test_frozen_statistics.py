"""A frozen BatchNorm layer uses its stored statistics, and keeps them."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

from lightyear_jax import InputError, build
from lightyear_jax.models import catalogue, patterns
from tests.helpers import TINY, NormalisedCNN, assert_close, flat, run_tiny, small_images


class Told(nn.Module):
    """Its first layer learns the mode as it is built, and its second as it is called."""

    num_classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, name="first")(x.reshape(len(x), -1))
        x = nn.BatchNorm(name="second")(nn.Dense(5)(x), not train)
        return nn.Dense(self.num_classes, name="head")(x)


class ToldNnx(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.first, self.second = nnx.BatchNorm(49, rngs=rngs), nnx.BatchNorm(5, rngs=rngs)
        self.body, self.head = nnx.Linear(49, 5, rngs=rngs), nnx.Linear(5, num_classes, rngs=rngs)

    def __call__(self, x, train):
        x = self.body(self.first(x.reshape(len(x), -1)))
        return self.head(self.second(x, use_running_average=not train))


def divided(source, *frozen, rank=None):
    base = catalogue.create(source, {}, 10, (7, 7, 1))
    return patterns.divided(base, frozen, (), rank, frozenset())


@pytest.mark.parametrize(("source", "rank"), [(Told, None), (Told, 2), (ToldNnx, None)])
def test_a_frozen_body_trains_as_it_evaluates(source, rank):
    model, key = divided(source, "*", "!head", rank=rank), jax.random.key(0)
    whole, x = model.whole.init(key), 3 + jax.random.normal(key, (6, 7, 7, 1))
    logits, updated = model.holding(whole).train(model.divide(whole), x, key)
    assert_close(logits, model.whole.logits(whole, x), 1e-6)
    assert not jax.tree.leaves(updated["batch_stats"])


@pytest.mark.parametrize("source", [Told, ToldNnx])
@pytest.mark.parametrize(
    ("frozen", "following"),
    [
        (["first"], {"second"}),
        (["second/scale", "second/bias"], {"first"}),
        (["*/scale"], {"first", "second"}),
        (["*", "!head", "!second"], {"second"}),
        (["*", "!head", "!*/var"], {"first", "second"}),
    ],
)
def test_the_other_layers_follow_the_data(source, frozen, following):
    model, key = divided(source, *frozen), jax.random.key(0)
    whole, x = model.whole.init(key), 3 + jax.random.normal(key, (6, 7, 7, 1))
    before, after = whole["batch_stats"], model.whole.train(whole, x, key)[1]["batch_stats"]
    assert {name for name in before if (flat(before[name]) != flat(after[name])).any()} == following


@pytest.mark.end_to_end
def test_a_run_neither_changes_nor_sends_them():
    settings = {"method.name": "fedavg", "model.frozen": ["*", "!Dense_0"], "rounds": 1}
    result = run_tiny(settings, model=NormalisedCNN)
    statistics = result.global_model["batch_stats"]["BatchNorm_0"]
    np.testing.assert_array_equal([statistics["mean"], statistics["var"]], [[0] * 4, [1] * 4])
    assert result.metrics[0]["bytes_sent"] == 2 * 5 * 4 * (64 * 10 + 10)


def test_fedbn_needs_a_layer_that_is_not_frozen():
    settings = TINY | {"method.name": "fedbn", "model.hidden": None}
    with pytest.raises(InputError, match="frozen covers them all"):
        build(settings | {"model.frozen": "Batch*"}, model=NormalisedCNN, data=small_images())
    settings["model.frozen"] = ["Batch*", "!*/var"]
    model = build(settings, model=NormalisedCNN, data=small_images())[0].trainer.model
    assert model.personal == {"batch_stats/BatchNorm_0/mean", "batch_stats/BatchNorm_0/var"}
