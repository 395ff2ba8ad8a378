"""Training a first dense layer in sample space gives what training its weights gives."""

import flax.linen as nn
import jax
import pytest
from flax import nnx

from lightyear_jax import build
from tests.helpers import TINY, assert_close, small_images

KEY = jax.random.key(0)
FEW_SAMPLES = {key: value for key, value in TINY.items() if key != "model.hidden"} | {
    "data.samples_per_client": 26,
    "train": {"optimizer": "sgd", "lr": 0.02, "lr_decay": 0.5, "epochs": 6, "batch_size": 5},
    "train.class_weights": "balanced",
    "method.name": "dfedavg",
}


class Dense(nn.Module):
    num_classes: int = 10
    twist: str = ""

    @nn.compact
    def __call__(self, x, train=False):
        x = (x.swapaxes(1, 2) if self.twist == "transposed" else x).reshape(len(x), -1)
        x = nn.Dropout(0.2 * (self.twist == "input dropout"), deterministic=not train)(x)
        first = nn.Dense(49)
        h = first(x)
        h = {"skip": lambda: h + x, "tied": lambda: first(h)}.get(self.twist, lambda: h)()
        h = nn.relu(nn.BatchNorm(use_running_average=not train)(h))
        return nn.Dense(self.num_classes)(nn.Dropout(0.1, deterministic=not train)(h))


class Layered(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.hidden = nnx.List([nnx.Linear(49, 32, rngs=rngs)])
        self.head = nnx.Linear(32, num_classes, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.tanh(self.hidden[0](x.reshape(len(x), -1))))


def after_two_rounds(method, federation):
    state, step = method.init(KEY, federation), jax.jit(method.step)
    for _ in range(2):
        state, _ = step(KEY, state, federation)
    return method.client_models(state)


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("model", "settings"),
    [(Dense, {}), (Layered, {}), (None, {"method.name": "ditto", "compute.path": "accelerator"})],
)
def test_it_is_the_same_training(model, settings):
    method, federation = build(FEW_SAMPLES | settings, data=small_images(), model=model)
    assert method.trainer.after_first_layer
    plain = method.replace(trainer=method.trainer.replace(after_first_layer=None))
    assert_close(after_two_rounds(method, federation), after_two_rounds(plain, federation), 1e-5)


@pytest.mark.parametrize(
    ("twist", "settings"),
    [
        *((twist, {}) for twist in ("transposed", "input dropout", "skip", "tied")),
        ("", {"train.momentum": 0.9}),
        ("", {"train.weight_decay": 0.1}),
        ("", {"train.clip_norm": 1.0}),
        ("", {"train.augment": ["flip"]}),
        ("", {"data.samples_per_client": 200}),  # which would be slower
    ],
    ids=str,
)
def test_it_is_not_used_where_it_does_not_hold(twist, settings):
    method, _ = build(FEW_SAMPLES | settings, data=small_images(), model=Dense(twist=twist))
    assert method.trainer.after_first_layer is None
