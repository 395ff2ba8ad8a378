"""Sources that hold arrays: .npz, IDX, LEAF and TFDS."""

import gzip
import json
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from lightyear_jax import InputError, build
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import tfds as tfds_reader
from lightyear_jax.host import machine
from tests.data.files import grey, idx_bytes, load, names, noise

X, Y = noise(6, 5, 5), np.array([0, 1, 2, 0, 1, 2])


def test_our_keys(tmp_path):
    np.savez(tmp_path / "a.npz", x=X[:4], y=Y[:4], site=[*"bbaa"], x_test=X[4:], y_test=Y[4:])
    dataset = load(tmp_path / "a.npz")
    np.testing.assert_array_equal(dataset.x[..., 0], X)
    assert dataset.y.tolist() == Y.tolist()
    assert dataset.site.tolist() == [1, 1, 0, 0, -1, -1]
    assert dataset.subset.tolist() == [0, 0, 0, 0, 2, 2]


def test_medmnist_keys(tmp_path):
    parts = zip(["train", "val", "test"], np.split(X, 3), np.split(Y[:, None], 3), strict=True)
    arrays = {f"{n}_{k}": a for n, x, y in parts for k, a in {"images": x, "labels": y}.items()}
    np.savez(tmp_path / "a.npz", **arrays)
    dataset = load(tmp_path / "a.npz")
    assert (dataset.y.tolist(), dataset.subset.tolist()) == (Y.tolist(), [0, 0, 1, 1, 2, 2])


@pytest.mark.filterwarnings("error")
def test_keys_as_people_name_them(tmp_path):
    arrays = {"X_train": X, "train_labels": Y, "x_valid": X, "y_valid": Y, "test_x": X, "test_y": Y}
    facts = {"patient_id": [7, 7, 8, 8, 9, 9], "sites": [b"Z\xc3\xbcrich"] * 6, "notes": [{}]}
    np.savez(tmp_path / "a.npz", **arrays, **facts, subset=["Train"] * 4 + ["test"] * 2)
    dataset = load(tmp_path / "a.npz")
    assert dataset.subset.tolist() == [0] * 4 + [2] * 2 + [1] * 6 + [2] * 6
    assert (dataset.patient[:7].tolist(), dataset.sites) == ([0, 0, 1, 1, 2, 2, -1], ("Zürich",))


@pytest.mark.parametrize("key", ["test_x", "patients", "site_test", "case_id", "train_indices"])
def test_a_key_that_looks_meant_and_does_not_fit_is_refused(key):
    arrays = {"x": X, "y": Y, key: [1, 2]}
    with pytest.raises(InputError, match=f"{key} of the data passed in has 2 entries"):
        load(arrays)
    assert load(arrays, ignore_columns=(key,)).digest == load({"x": X, "y": Y}).digest


def test_other_keys_are_unused():
    others = {"class_names": [*"abc"], "mean": 0.5, "image": [*"uvwxyz"], "age": Y}
    dataset = load({"x": X, "y": Y, **others})
    assert dataset.digest == load({"x": X, "y": Y}).digest
    assert dataset.roles == {"x": "input", "y": "label", "image": "unused", "age": "unused"}


def test_axes_that_the_shape_does_not_tell():
    arrays = {"x": noise(6, 8, 20, 20), "y": Y}
    with pytest.raises(InputError, match=r"Set data.axes"):
        load(arrays)
    assert load(arrays, axes="dhw").x.shape == (6, 8, 20, 20, 1)


@pytest.mark.parametrize(("channels", "axes"), [(1, None), (3, None), (4, None), (13, "chw")])
def test_channels_first(channels, axes):
    x = noise(6, 8, 8, channels)
    dataset = load({"x": np.moveaxis(x, 3, 1), "y": x[:, None, ..., 0] > 99}, axes=axes)
    np.testing.assert_array_equal(dataset.x, x)
    np.testing.assert_array_equal(dataset.y, x[..., 0] > 99)


def test_labels_from_1():
    with pytest.warns(UserWarning, match="start at 1"):
        dataset = load({"x": X, "y": Y + 1})
    assert (dataset.y.tolist(), dataset.classes) == (Y.tolist(), ("1", "2", "3"))
    assert load({"x": X, "y": Y + 1}, classes=(0, 1, 2, 3)).y.tolist() == (Y + 1).tolist()
    with pytest.warns(UserWarning, match="has the label 1, yet"):
        load({"x": X, "y": 2 * Y})
    assert load({"x": X, "y": 2 * Y}, classes=(4, 2, 0)).y.tolist() == (2 - Y).tolist()
    with pytest.raises(InputError, match="lacks the label 4"):
        load({"x": X, "y": 2 * Y}, classes=(0, 2))


def test_masks_of_0_and_255():
    dataset = load({"x": X, "y": (X > 128) * 255})
    assert dataset.segmentation
    np.testing.assert_array_equal(dataset.y, X > 128)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"scans": X}, "holds scans. Give x, of"),
        ({"x": X}, "has no label among x"),
        ({"x": X, "y": Y[:5]}, "y of .* has 5 entries, for 6"),
        ({"x": X, "y": np.eye(3)[Y]}, "one-hot"),
        ({"x": X, "y": Y - 1}, "Row 0 .* the label -1"),
        ({"x": X, "y": np.where(Y == 2, np.nan, Y)}, "Row 2 .* no label"),
        ({"x": np.where(X[3, 0, 0] == X, np.nan, X)[3:], "y": Y[3:]}, "Row 0 .* NaN"),
        ({"x": X, "y": np.full((6, 3), 2)}, "not all 0 or 1"),
        ({"x": X / 255, "y": Y, "x_test": 1.0 * X, "y_test": Y}, "differ in scale"),
        ({"x": X, "y": Y, "site": [1, 2]}, "2 entries"),
        ({"x": X, "y": Y, "x_test": X}, "y for only some splits"),
        ({"x": X, "y": Y, "patient": np.array([*"abcde", None])}, "no Python objects"),
        ({"x": X, "y": Y, "patient": [*"abcde", ""]}, "Row 5 .* patient is empty"),
        ({"x": X, "y": np.array([{}] * 6)}, "no Python objects"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.npz")


def test_pickles_are_never_opened(tmp_path):
    np.save(tmp_path / "a.npy", {"image": X})
    with pytest.raises(InputError, match="pickle, which is never opened"):
        load(tmp_path / "a.npy")


def test_the_decompressed_size_is_checked_first(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((6, 1000, 1000), np.uint8), y=Y)
    monkeypatch.setattr(machine, "ram_bytes", lambda: 10**6)
    with pytest.raises(InputError, match="would take 12 MB"):
        load(tmp_path / "a.npz")


def test_idx(tmp_path):
    images = tmp_path / "train-images-idx3-ubyte.gz"
    images.write_bytes(gzip.compress(idx_bytes(X)))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx_bytes(Y.astype(np.uint8)))
    np.testing.assert_array_equal(load(tmp_path).x[..., 0], X)
    images.write_bytes(gzip.compress(idx_bytes(X)[:-1]))
    with pytest.raises(InputError, match=r"ubyte\.gz is damaged"):
        load(tmp_path)
    images.write_bytes(struct.pack(">HBB3I", 0, 8, 3, 10**9, 1000, 1000))
    with pytest.raises(InputError, match="would take"):
        load(tmp_path)


def write_leaf(path, users):
    data = {
        u: {"x": (X[r] / 255).reshape(-1, 25).tolist(), "y": Y[r].tolist()}
        for u, r in users.items()
    }
    sizes = list(map(len, users.values()))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"users": list(users), "num_samples": sizes, "user_data": data}))


def test_leaf(tmp_path):
    write_leaf(tmp_path / "train" / "all_data_0_niid_train_9.json", {"f1": [0, 1], "f2": [2]})
    write_leaf(tmp_path / "train" / "all_data_1_niid_train_9.json", {"f3": [3, 4]})
    write_leaf(tmp_path / "test" / "all_data_0_niid_test_9.json", {"f1": [5]})
    dataset = load(tmp_path)
    np.testing.assert_array_equal(dataset.x[..., 0], X, strict=True)
    assert names(dataset.site, dataset.sites) == ["f1", "f1", "f2", "f3", "f3", "f1"]
    assert dataset.subset.tolist() == [0, 0, 0, 0, 0, 2]
    assert load(tmp_path, leaf_client="file").site.tolist() == [0, 0, 0, 1, 1, 0]


def test_femnist_as_leaf_builds_it_and_split_by_user(tmp_path):
    write_leaf(tmp_path / "data" / "train" / "all_data_0.json", {"f1": [0, 1], "f3": [2, 3]})
    write_leaf(tmp_path / "data" / "test" / "all_data_0.json", {"f2": [4, 5]})
    write_leaf(tmp_path / "data" / "all_data" / "all_data_0.json", {"f4": [0]})
    grey(tmp_path / "data" / "raw_data" / "by_class" / "30" / "0.png", 0)
    assert load(tmp_path).digest == load(tmp_path / "data").digest
    with pytest.warns(UserWarning, match="1 of 3 sites have no training images"):
        _, federation = build({"data.source": tmp_path, "method.name": "fedavg"})
    assert federation.clients == 2
    np.testing.assert_array_equal(federation.global_test.x[..., 0], X[4:])


def test_leaf_with_a_wrong_count_is_refused(tmp_path):
    write_leaf(path := tmp_path / "a.json", {"f1": [0, 1]})
    path.write_text(path.read_text().replace('"num_samples": [2]', '"num_samples": [3]'))
    with pytest.raises(InputError, match="f1 has 2 images and 2 labels, not 3"):
        load(path)


def test_tfds_through_the_real_library():
    import tensorflow_datasets as tfds

    class LightyearSquares(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            image, label = (
                tfds.features.Image(shape=(5, 5, 3)),
                tfds.features.ClassLabel(names="abc"),
            )
            features = tfds.features.FeaturesDict({"image": image, "label": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {
                "train": self._generate_examples(range(4)),
                "test": self._generate_examples([4, 5]),
            }

        def _generate_examples(self, rows):
            for row in rows:
                yield row, {"image": Image.fromarray(X[row]).convert("RGB"), "label": Y[row]}

    dataset = load("tfds:lightyear_squares")
    assert dataset.classes == ("a", "b", "c")
    found = {
        x[..., 0].tobytes(): facts
        for x, *facts in zip(dataset.x, dataset.y, dataset.subset, strict=True)
    }
    assert found == {X[row].tobytes(): [Y[row], 2 * (row > 3)] for row in range(6)}


def test_tfds_asks_for_two_bytes_a_pixel_of_16_bits(monkeypatch):
    asked = []
    monkeypatch.setattr(machine, "require_ram", lambda size, *_: asked.append(size))
    features = {
        "image": SimpleNamespace(shape=(5, 5, 1), np_dtype=np.uint16),
        "label": SimpleNamespace(names=["a", "b"]),
    }
    examples = [{"image": np.ones((5, 5, 1), np.uint16), "label": label} for label in (0, 1)]
    info = SimpleNamespace(supervised_keys=None, features=features)
    builder = SimpleNamespace(name="deep", info=info, as_data_source=lambda: {"train": examples})
    tfds_reader.read(builder, DataOptions(samples_per_client=1))
    assert asked == [2 * 25 * 2]
