"""FedVG's gradients in training mode, against a network by hand and against PyTorch's ResNet-18."""

import subprocess

import flax.linen as nn
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from lightyear_jax import build
from lightyear_jax.core import trees
from lightyear_jax.methods import FedVg
from lightyear_jax.models.weights.namings import NAMINGS
from tests.helpers import ROOT, assert_close, small_images
from tests.programs import KEY


class Normalised(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(4, use_bias=False)(x.reshape(len(x), -1))
        return nn.Dense(self.num_classes)(nn.BatchNorm(use_running_average=not train)(x))


@pytest.mark.parametrize(("path", "room"), [("cpu", 16), ("accelerator", 16), ("accelerator", 99)])
def test_each_batch_takes_its_own_statistics(path, room):
    config = {"method.name": "fedvg", "method.mode": "training", "train.batch_size": 8}
    config |= {"compute.path": path, "compute.devices": 1}
    config |= {"data.clients": 2, "data.samples_per_client": 40, "data.split": [30, 10, 0]}
    method, federation = build(config, data=small_images(), model=Normalised)
    shared = federation.shared_validation.replace(chunk=room)
    np.testing.assert_array_equal(shared.y, np.ravel(federation.validation.y[:2, :10]))
    model = method.trainer.model.init(KEY)

    def loss(params):
        total = 0
        for rows, real in [(range(8), 8), (range(8, 16), 8), ([16, 17, 18, 19, 0, 1, 2, 3], 4)]:
            x, y = shared.batch(np.array(rows))
            hidden = x.reshape(8, -1) @ params["Dense_0"]["kernel"]
            hidden = (hidden - hidden.mean(0)[None]) / (hidden.var(0)[None] + 1e-5) ** 0.5
            hidden = (
                hidden * params["BatchNorm_0"]["scale"][None] + params["BatchNorm_0"]["bias"][None]
            )
            logits = hidden @ params["Dense_1"]["kernel"] + params["Dense_1"]["bias"][None]
            total -= jax.nn.log_softmax(logits)[np.arange(real), y[:real]].sum() / 20
        return total

    found = jax.jit(method.trainer.training_gradient)(KEY, model, shared)
    assert_close(found, jax.jit(jax.grad(loss))(model["params"]), 1e-4)


class Remembering(FedVg):
    def new_server_memory(self, params, clients):
        return trees.repeat(params, clients)

    def update(self, cohort, weights):
        return self.aggregate(cohort.updates, weights), cohort.models["params"]


def as_pytorch(params):
    tensors = {}
    for path, array in trees.named_leaves(params).items():
        name = path.replace("/", ".").replace("kernel", "weight").replace("scale", "weight")
        turned = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        tensors[NAMINGS["resnet18"](name, ())] = np.ascontiguousarray(turned)
    return tensors


def both_weights(settings, folder, python):
    """Ours and PyTorch's, for the models that a first round's clients send."""
    method, federation = build(settings | {"method.mode": "training"}, method=Remembering)
    state, info = jax.jit(method.step)(KEY, jax.jit(method.init)(KEY, federation), federation)
    sent = jax.device_get(state.shared["memory"])
    for row in range(len(info["weights"])):
        save_file(as_pytorch(trees.take(sent, row)), folder / f"{row:03}.safetensors")
    np.savez(folder / "validation.npz", *federation.shared_validation.batch(slice(None)))
    command = [python, "-m", "tests.methods.torch_fedvg", folder]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    return np.asarray(info["weights"]), np.array(printed.split(), float)


@pytest.mark.slow
def test_a_rounds_weights_match_pytorch(tmp_path, torch_python):
    settings = {"data.clients": 4, "data.alpha": 0.05, "data.samples_per_client": 96}
    settings |= {"data.split": [2, 1, 0], "data.channels": 3, "model.name": "resnet18"}
    settings |= {"train.optimizer": "sgd", "train.lr": 0.01, "compute.devices": 1}
    settings |= {"model.pretrained": "timm/resnet18.tv_in1k", "train.epochs": 5}
    ours, theirs = both_weights(settings, tmp_path, torch_python)
    assert theirs.max() > 1.05 * theirs.min()
    np.testing.assert_allclose(ours, theirs, rtol=5e-3)
