import flax.linen as nn
import jax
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


@pytest.mark.end_to_end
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


class Told(nn.Module):
    """The reference: its mode is an argument."""

    num_classes: int

    def layers(self, x, train):
        x = nn.Dense(8)(x.reshape(len(x), -1))
        x = nn.BatchNorm(momentum=0.5)(x, not train)
        x = nn.Dropout(0.3, deterministic=not train)(x)
        return nn.Dense(self.num_classes)(x)

    @nn.compact
    def __call__(self, x, train):
        return self.layers(x, train)


class Field(Told):
    train: bool

    @nn.compact
    def __call__(self, x):
        return self.layers(x, self.train)


class AlwaysTraining(Told):
    @nn.compact
    def __call__(self, x):
        return self.layers(x, True)


class Sowing(Told):
    collection: str = "logs"

    @nn.compact
    def __call__(self, x, train):
        self.sow(self.collection, "activity", x.mean())
        return self.layers(x, train)


@pytest.mark.end_to_end
@pytest.mark.filterwarnings("ignore:What the model sows into logs")
def test_every_way_to_write_a_mode_trains_and_predicts_alike():
    def logits(model):
        return run_tiny({"rounds": 1}, model=model).predict(small_images()["x_test"][:9])

    wanted = logits(Told)
    for model in (Field, Field(10, train=True), AlwaysTraining, Sowing):
        np.testing.assert_allclose(logits(model), wanted, atol=1e-5, err_msg=str(model))


def test_a_sown_loss_is_refused():
    with pytest.raises(InputError, match="sows into losses is not added to the loss"):
        run_tiny(model=Sowing(10, collection="losses"))


def test_other_randomness_in_evaluation_is_refused():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(10)(x.reshape(len(x), -1) + jax.random.normal(self.make_rng("noise")))

    with pytest.raises(InputError, match="draws random numbers in evaluation"):
        run_tiny(model=Noisy())


def test_an_nnx_class_that_freezes_a_norm_sows_and_has_a_mode():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, num_classes, rngs):
            self.training = True
            self.frozen = nnx.BatchNorm(49, use_running_average=True, rngs=rngs)
            self.live = nnx.BatchNorm(49, rngs=rngs)
            self.out = nnx.Linear(49, num_classes, rngs=rngs)

        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x)
            x = x.reshape(len(x), -1)
            return self.out(self.frozen(x) + self.live(x)) + (0 if self.training else 1000)

    result = run_tiny({"rounds": 1}, model=Net)
    statistics = result.models["batch_stats"]
    assert not statistics["frozen"]["mean"].any()
    assert statistics["live"]["mean"].all()
    assert result.predict(small_images()["x_test"]).min() > 900


def test_an_nnx_module_that_was_left_in_eval_is_not_frozen():
    from flax import nnx

    namespace = {}
    exec(NNX, namespace)
    module = namespace["make"](10, nnx.Rngs(3))
    module.eval()
    assert not np.isin(flat(run_tiny(model=module).models["batch_stats"]), [0, 1]).any()
