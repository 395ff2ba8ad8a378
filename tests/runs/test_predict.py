import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from lightyear_jax import InputError, load
from lightyear_jax.runs.storing import upgrades
from tests.helpers import FIXTURES, run_tiny, small_images

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = small_images()["x_test"][:4]


@pytest.fixture(scope="module", params=["bytes", "floats"])
def result(request):
    data = {"x": small_images()["x"], "y": small_images()["y"]}
    return run_tiny(data=data | {"x": data["x"] / 255} if request.param == "floats" else data)


@pytest.fixture
def logits(result):
    """Of X, in NumPy."""
    about, layers = (
        result._description,
        jax.device_get(list(result.global_model["params"].values())),
    )
    x = (X.reshape(4, -1) * (about["white"] / 255) - about["mean"][0]) / about["std"][0]
    hidden = np.maximum(x @ layers[0]["kernel"] + layers[0]["bias"], 0)
    return hidden @ layers[1]["kernel"] + layers[1]["bias"]


BATCHES = {
    "bytes": X,
    "unit floats": X / 255,
    "floats of 0 to 255": np.float32(X),
    "16-bit": X * np.uint16(257),
    "nested lists": X.tolist(),
    "flat rows": X.reshape(4, -1),
    "channels first": X[:, None],
    "rgb": np.stack([X] * 3, -1),
    "assorted": [X[0], X[1, ..., None] / 255, Image.fromarray(X[2]).convert("P"), X[3, None]],
}


@pytest.mark.parametrize("form", BATCHES)
def test_a_batch_in_any_form(result, logits, form):
    np.testing.assert_allclose(result.predict(BATCHES[form]), logits, atol=1e-4)


def test_one_image(result, logits):
    for image in (X[0], X[0, ..., None], np.stack([X[0]] * 3, -1), Image.fromarray(X[0])):
        np.testing.assert_allclose(result.predict(image), logits[:1], atol=1e-4)


def test_mixed_sizes(result):
    images = [np.full(shape, 90, np.uint8) for shape in [(7, 7), (20, 30), (9, 9, 3)]]
    np.testing.assert_allclose(
        result.predict(images), [result.predict(images[0])[0]] * 3, atol=1e-4
    )


def test_standardised_images_are_refused(result):
    with pytest.raises(InputError, match="Give raw pixels"):
        result.predict((X - X.mean()) / X.std())


def test_no_sample_depends_on_the_rest_of_its_batch(result):
    batch = np.stack([X[0] / 255, np.float32(X[1]), X[2] / 25, 0.0 * X[3]])
    np.testing.assert_array_equal(
        result.standardised(batch), np.concatenate(list(map(result.standardised, batch)))
    )


def test_features_are_never_rescaled():
    x = np.random.default_rng(0).random((40, 3), np.float32)
    config = {"data.mean": 0, "data.std": 1, "data.clients": 2, "method.name": "local"}
    result = run_tiny(config, data={"x": x, "y": np.arange(40) % 2})
    rows = np.float32([[0.5, 0, 1], [200, 100, 0]])
    with pytest.warns(UserWarning, match="50 deviations"):
        np.testing.assert_array_equal(result.standardised(rows)[:, 0, 0], rows)


@pytest.mark.parametrize(
    ("stored", "white"),
    [
        ({"mean": [80], "std": [50]}, 255),
        ({"mean": [-500], "std": [600]}, None),
        ({"mean": [900], "std": [500], "white": 65535}, None),
        ({"mean": [30000], "std": [9000], "white": 65535}, 65535),
        ({"mean": [0.5] * 3, "std": [0.2] * 3, "white": None, "coding": {"window": "none"}}, 1),
    ],
)
def test_the_white_of_a_run_of_format_1(stored, white):
    stored = stored | {"format_version": 1, "classes": [], "image": [7, 7, len(stored["mean"])]}
    assert upgrades.upgraded(stored)["white"] == white


def test_a_run_that_stored_no_white_task_or_coding(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_1" / "scaffold", tmp_path / "run")
    stored = json.loads((folder / "run.json").read_text())
    about = {key: one for key, one in stored.items() if key not in ("white", "task", "coding")}
    (folder / "run.json").write_text(json.dumps(about))
    np.testing.assert_allclose(load(folder).predict(X / 255), load(folder).predict(X), atol=1e-4)


def test_inputs_far_from_the_training_data_earn_a_warning():
    rows = np.random.default_rng(0).normal(size=(200, 4))
    settings = {"rounds": 1, "method.name": "fedavg"}
    result = run_tiny(settings, data={"x": rows, "y": (rows[:, 0] > 0).astype(int)})
    for use in (result.predict, result.standardised):
        with pytest.warns(UserWarning, match="deviations from the training data's mean"):
            use(rows + 100)
