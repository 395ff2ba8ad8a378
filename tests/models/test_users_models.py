import flax.linen as nn
import numpy as np
import pytest

from lightyear_jax import InputError, load
from tests.helpers import NormalisedCNN, flat, run_tiny, small_images

LINEN = """
from tests.helpers import NormalisedCNN

def make(num_classes):
    return NormalisedCNN(num_classes)
"""
NNX = """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, num_classes, rngs, width):
        self.layers = nnx.List([nnx.Linear(49, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)])
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.out = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, x):
        x = x.reshape(len(x), -1)
        for layer in self.layers:
            x = layer(x)
        return self.out(self.dropout(nnx.relu(x)))

def make(num_classes, rngs, width=16):
    return Net(num_classes, rngs, width)
"""


def from_file(tmp_path, source):
    (tmp_path / "net.py").write_text(source)
    return {"model.name": f"{tmp_path / 'net.py'}:make", "model.hidden": None, "train.lr": 0.02}


@pytest.mark.parametrize("source", [LINEN, NNX], ids=["linen", "nnx"])
def test_a_model_with_batch_norm_and_dropout_learns_and_reloads(tmp_path, source):
    result = run_tiny(from_file(tmp_path, source) | {"train.epochs": 3}, tmp_path / "run")
    assert result.summary["honest_mean"] > 0.5
    assert not np.isin(flat(result.models["batch_stats"]), [0, 1]).any()
    predicted = load(tmp_path / "run").predict(small_images()["x_test"]).argmax(1)
    assert np.mean(predicted == small_images()["y_test"]) == pytest.approx(result.summary["global"])


def test_an_nnx_module_that_is_already_built(tmp_path):
    from flax import nnx

    namespace = {}
    exec(NNX, namespace)
    module = namespace["make"](10, nnx.Rngs(3))
    result = run_tiny({"train.lr": 0, "method.name": "local", "rounds": 1}, model=module)
    np.testing.assert_allclose(
        result.global_model["params"]["out"]["kernel"], module.out.kernel[...], rtol=1e-6
    )


def test_a_model_from_python_must_be_passed_again(tmp_path):
    result = run_tiny({"train.optimizer": "sgd"}, tmp_path, model=NormalisedCNN)
    with pytest.raises(InputError, match="Pass model= again"):
        _ = load(tmp_path).models
    assert (flat(load(tmp_path, model=NormalisedCNN).models) == flat(result.models)).all()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import flax.linen as nn\ndef make(:\n", r"net\.py:2: SyntaxError"),
        ("\n\nimport no_such_module\n", r"net\.py:3: ModuleNotFoundError"),
        ("def make(num_classes):\n    return 1 / 0\n", r"net\.py:2: ZeroDivisionError"),
        (NNX.replace("Linear(49", "Linear(50"), r"net\.py:13: TypeError"),
        ("def mike(num_classes): ...\n", "no function make. Did you mean mike"),
        ("def make(): ...\n", "cannot be called with .num_classes"),
        ("def make(num_classes): ...\n", "must be a Flax linen or NNX module"),
    ],
)
def test_an_error_points_at_the_users_line(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        run_tiny(from_file(tmp_path, source))


def test_logits_of_the_wrong_shape_are_refused():
    with pytest.raises(InputError, match=r"shape \(1, 10\), but the model gives \(1, 7, 7, 10\)"):
        run_tiny(model=nn.Dense(10))
