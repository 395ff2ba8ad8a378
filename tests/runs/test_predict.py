import dataclasses

import jax
import numpy as np
import pytest
from PIL import Image

from lightyear_jax import InputError
from tests.helpers import run_tiny, small_images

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


def test_a_run_that_did_not_record_its_white():
    result = run_tiny()
    about = {key: value for key, value in result._description.items() if key != "white"}
    older = dataclasses.replace(result, _description=about)
    np.testing.assert_allclose(older.predict(X / 255), result.predict(X), atol=1e-4)
