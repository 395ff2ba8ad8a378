"""Language models: a label at each position, padding, and perplexity."""

import csv
import io
import runpy

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import log_softmax

from lightyear_jax import InputError, report, run
from lightyear_jax.config import parsing
from lightyear_jax.data import sources
from lightyear_jax.data.next_tokens import PADDING
from lightyear_jax.data.options import DataOptions
from lightyear_jax.training import losses
from lightyear_jax.training.options import TrainOptions
from tests.helpers import EXAMPLES

Transformer = runpy.run_path(EXAMPLES / "transformer.py")["Transformer"]
BASE = {"rounds": 3, "data.clients": 3, "method.name": "fedavg", "compute.devices": 1}
BASE |= {"train.lr": 0.03, "train.batch_size": 16}


def counting(rows=240, length=9):
    """Each row counts up through the tokens 1 to 11 for a while, and is then padded with 0."""
    rng = np.random.default_rng(0)
    tokens = (rng.integers(11, size=(rows, 1)) + np.arange(length)) % 11 + 1
    return tokens * (np.arange(length) < rng.integers(2, length + 1, (rows, 1)))


def labels_of(x, y, **options):
    return sources.load({"x": x, "y": y}, parsing.load({"data": options}).data).y


class Bigram(nn.Module):
    """It has three more logits than the data has tokens."""

    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(15)(nn.Embed(15, 8)(tokens))


def test_each_way_to_save_the_labels_reads_alike(tmp_path):
    x = counting()
    moved = np.pad(x[:, 1:], [(0, 0), (0, 1)])
    wanted = np.where(moved, moved, PADDING)
    for y in (moved, np.where(moved, moved, -100), x, np.where(x, x, -100), x.astype(np.uint8)):
        np.testing.assert_array_equal(labels_of(x, y), wanted)
    np.testing.assert_array_equal(labels_of(x[:, :-1], x[:, 1:]), wanted[:, :-1])
    np.testing.assert_array_equal(labels_of(x, None, task="next_token"), wanted)
    rows = [row[row > 0].tolist() for row in x]
    columns = {"input_ids": rows, "labels": rows, "attention_mask": [[1] * len(r) for r in rows]}
    pq.write_table(pa.table(columns), tmp_path / "train.parquet")
    read = sources.load(str(tmp_path / "train.parquet"), DataOptions())
    pairs = np.stack([read.x, read.y])[:, (read.x > 0) & (read.y != PADDING)]
    np.testing.assert_array_equal(pairs, np.stack([x, wanted])[:, wanted != PADDING])


def test_running_text_has_no_padding():
    text = np.random.default_rng(0).integers(4, size=(500, 13))
    np.testing.assert_array_equal(labels_of(text[:, :-1], text[:, 1:]), text[:, 1:])


def test_what_is_unclear_is_refused_with_the_key_that_settles_it():
    x = counting()
    x[:20, 1], x[:20, 2] = 0, 5
    with pytest.raises(InputError, match=r"token 0 fills the ends .* data\.ignore = \[0\]"):
        labels_of(x, x)
    assert np.sum(labels_of(x, x, ignore=[]) == PADDING) == len(x)
    assert not np.any(labels_of(x, x, ignore=[0]) == 0)
    tags = counting() % 3
    with pytest.raises(InputError, match="or to next_token"):
        labels_of(counting(), tags)
    np.testing.assert_array_equal(labels_of(counting(), tags, task="next_token", ignore=[]), tags)
    with pytest.raises(InputError, match="as inputs and as labels"):
        labels_of(x, x[:, 0], task="next_token")


def test_a_worked_loss():
    logits = jnp.log(jnp.array([[[0.5, 0.5], [0.75, 0.25], [0.99, 0.01]]]))
    loss = losses.per_image(logits, jnp.array([[0, 1, PADDING]]), None, TrainOptions())
    assert loss.tolist() == pytest.approx([np.log(2 * 4) / 2])


@pytest.mark.usefixtures("no_figures")
def test_perplexity_counts_each_token_once_and_no_padding(lightyear, tmp_path):
    x = counting()
    data = {"x": x[:180], "y": x[:180], "x_test": x[180:], "y_test": x[180:]}
    result = run(BASE | {"eval.also": ["accuracy"]}, tmp_path / "run", model=Bigram(), data=data)
    logits, wanted = result.predict(x[180:])[:, :-1], x[180:, 1:]
    log_p = np.take_along_axis(log_softmax(logits, -1), wanted[..., None], -1)[..., 0][wanted > 0]
    assert result.summary["global"] == pytest.approx(np.exp(-log_p.mean()), rel=1e-5)
    right = (logits.argmax(-1) == wanted)[wanted > 0]
    assert result.summary["accuracy_global"] == pytest.approx(right.mean())
    assert result.metrics[-1]["global"] < result.metrics[0]["global"] / 2
    assert result.summary["honest_worst"] == max(result.summary["per_client"])
    assert result.details.perplexity.iloc[-1] == pytest.approx(result.summary["global"], rel=1e-5)
    assert f"{result.summary['global']:.4g} (1)" in str(report(tmp_path / "run"))


@pytest.mark.end_to_end
def test_the_commands_check_train_and_continue_a_row(lightyear, tmp_path):
    x = counting()
    np.savez(tmp_path / "text.npz", x=x, y=np.where(x, x, -100))
    words = [f"data.source={tmp_path / 'text.npz'}", "model.name=lstm", "model.hidden=16"]
    words += [f"{key}={value}" for key, value in (BASE | {"rounds": 20}).items()]
    assert "padded with 0" in lightyear("check", *words)[1]
    assert lightyear("run", *words, "--out", tmp_path / "run")[0] == 0
    assert lightyear("report", tmp_path / "run")[0] == 0
    short = x[(x > 0).sum(1) < 7]
    np.savez(tmp_path / "new.npz", x=short)
    rows = csv.DictReader(
        io.StringIO(lightyear("predict", tmp_path / "run", tmp_path / "new.npz")[1])
    )
    assert [int(row["next_token"]) for row in rows] == [row[row > 0][-1] % 11 + 1 for row in short]


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "settings",
    [
        {"method.name": "lightyear_guarded", "attack.name": "label_flip", "attack.clients": 1},
        {"method.name": "fedvg", "data.holdout": 30, "compute.path": "accelerator"},
        {"privacy.clip": 1.0, "privacy.noise": 0.01, "train.class_weights": "balanced"},
    ],
    ids=["guard", "fedvg", "privacy"],
)
def test_other_methods_learn_it(settings):
    metrics = run(BASE | settings, model=Bigram(), data=(counting(), counting())).metrics
    assert metrics[-1]["honest_mean"] < 0.7 * metrics[0]["honest_mean"]


def test_a_model_that_sees_ahead_is_refused():
    class Peeking(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            return nn.Dense(12)(nn.MultiHeadAttention(2)(nn.Embed(12, 8)(tokens)))

    with pytest.raises(InputError, match="causal mask"):
        run(BASE, model=Peeking(), data=(counting(), counting()))
    start = run(BASE | {"rounds": 0}, model=Transformer(12, 8, 1), data=(counting(), counting()))
    assert start.summary["honest_mean"] > 10
