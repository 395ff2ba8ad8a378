"""Losses, scores and augmentation, on worked numbers; and segmentation from end to end."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
import scipy.stats
from scipy.special import softmax

from lightyear_jax.compute.samples import Samples
from lightyear_jax.data.dataset import IGNORED
from lightyear_jax.training import losses, metrics
from lightyear_jax.training.augment import augment
from lightyear_jax.training.options import TrainOptions
from tests.helpers import discs, run_tiny


def score(metric, logits, y):
    """The images are their own logits, and the padding is a copy with the wrong labels."""
    logits, y = np.array(logits, np.float32), np.array(y)
    x = logits if logits.ndim == 4 else logits[:, None, None]
    channels = np.ones(x.shape[-1], np.float32)
    samples = Samples(
        np.concatenate([x, x]), np.concatenate([y, 0 * y]), len(y), 0 * channels, channels
    )

    def predict(x):
        return x if logits.ndim == 4 else x[:, 0, 0]

    return float(jax.jit(partial(metrics.score, metric, predict))(samples)[0])


def test_accuracy_and_balanced_accuracy():
    logits, y = np.eye(3)[[0, 0, 0, 1, 2]], [0, 0, 0, 0, 1]
    assert score("accuracy", logits, y) == pytest.approx(3 / 5)
    assert score("balanced_accuracy", logits, y) == pytest.approx((3 / 4 + 0) / 2)


@pytest.mark.parametrize("classes", [2, 4])
def test_auroc_is_the_mann_whitney_statistic(classes):
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(150, classes)).repeat(2, 0), rng.integers(classes, size=300)
    p = softmax(logits, axis=1)
    pairs = [(p[y == c, c], p[y != c, c]) for c in range(classes)]
    wanted = [scipy.stats.mannwhitneyu(a, b).statistic / len(a) / len(b) for a, b in pairs]
    assert score("auroc", logits, y) == pytest.approx(np.mean(wanted), abs=1e-5)


def test_dice_is_per_image_over_the_foreground_classes():
    given = np.array([[[1, 1, 2, 0]], [[0, 0, 0, 0]], [[1, 0, 0, 0]]])
    true = np.array([[[1, 0, 2, 2]], [[0, 0, 0, 0]], [[0, 0, 0, 0]]])
    assert score("dice", np.eye(3)[given], true) == pytest.approx((2 / 3 + 1 + 0) / 3)


def test_one_class_has_no_balanced_accuracy():
    assert np.isnan(score("balanced_accuracy", np.eye(2)[[1, 1]], [1, 1]))
    data = {"x": np.arange(40)[:, None], "y": np.arange(40) // 30, "site": np.arange(40) // 20}
    settings = {"data.clients": None, "data.partition": None, "data.split": [1, 0, 1]}
    summary = run_tiny(
        settings | {"eval.metric": "balanced_accuracy", "method.name": "local"}, data=data
    ).summary
    assert summary["per_client"] == [None, summary["honest_mean"]]
    assert "two classes" in summary["null_reasons"]["per_client"]


@pytest.mark.parametrize("name", ["accuracy", "dice", "balanced_accuracy"])
def test_ignored_pixels_and_images_are_not_scored(name):
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(4, 5, 6, 3)), rng.integers(3, size=(4, 5, 6))
    y[3] = y[:, :, 4:] = IGNORED
    assert score(name, logits, y) == pytest.approx(score(name, logits[:3, :, :4], y[:3, :, :4]))


@pytest.mark.parametrize("name", ["cross_entropy", "focal", "dice"])
def test_ignored_pixels_are_out_of_the_loss(name):
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(2, 5, 6, 3)), rng.integers(3, size=(2, 5, 6))
    y[1] = y[:, :, 4:] = IGNORED
    loss = partial(
        losses.per_image, class_weights=jax.numpy.arange(1, 4), options=TrainOptions(loss=name)
    )
    np.testing.assert_allclose(loss(logits, y), [*loss(logits[:1, :, :4], y[:1, :, :4]), 0], 1e-6)
    assert not jax.grad(lambda logits: loss(logits, y).sum())(logits)[y == IGNORED].any()


def test_a_run_learns_around_ignored_pixels():
    data = discs()
    y = np.where(np.random.default_rng(0).random(data["y"].shape) < 0.4, -1, np.int8(data["y"]))
    settings = {"data.clients": 2, "data.ignore": [-1], "train.lr": 0.3}
    settings |= {
        "train.class_weights": "balanced",
        "method.score": "calibration",
        "train.epochs": 5,
    }
    result = run_tiny(settings, data=data | {"y": y}, model=nn.Dense(2))
    assert (result.classes, result.summary["honest_mean"]) == (["0", "1"], 1)


def test_losses():
    def loss(name, logits, y, weights=None):
        return losses.per_image(np.array(logits), np.array(y), weights, TrainOptions(loss=name))[0]

    logits, pixels = np.log([[0.75, 0.25]]), np.log([[[[0.75, 0.25], [0.5, 0.5]]]])
    assert loss("cross_entropy", logits, [1]) == pytest.approx(np.log(4))
    assert loss("focal", logits, [1], np.array([1, 3])) == pytest.approx(3 * 0.75**2 * np.log(4))
    dice = 1 - (2 * 0.5 + 1) / (0.75 + 1 + 1)
    assert loss("dice", pixels, [[[0, 1]]]) == pytest.approx(dice)
    assert loss("cross_entropy_dice", pixels, [[[0, 1]]]) == pytest.approx(dice - np.log(0.375) / 2)


@pytest.mark.parametrize("name", ["flip", "vflip", "rotate", "crop"])
def test_a_mask_moves_with_its_image(name):
    y = discs(16)["y"].astype(np.int32)
    x, moved = jax.jit(partial(augment, names=[name]))(jax.random.key(0), 1.0 * y[..., None], y)
    np.testing.assert_array_equal(x[..., 0], moved)
    assert (moved != y).any()


@pytest.mark.slow
def test_multi_class_segmentation_under_the_guard():
    settings = {
        "model": {"name": "unet", "width": 4, "depth": 1},
        "model.hidden": None,
        "data": {"clients": 5, "partition": "iid"},
        "train": {"lr": 0.03, "batch_size": 5, "epochs": 6, "loss": "cross_entropy_dice"},
        "train.augment": ["flip"],
        "train.class_weights": "balanced",
        "method.name": "lightyear_guarded",
        "attack": {"name": "head", "clients": 2},
    }
    summary = run_tiny(settings, data=discs(100, classes=3, side=12)).summary
    assert summary["metric"] == "dice"
    assert summary["honest_mean"] > 0.7
