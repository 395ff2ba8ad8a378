"""Sets by name, from a server on loopback that offers small files in their publishers' layouts."""

import gzip
import hashlib
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import h5py
import numpy as np
import pytest

from lightyear_jax import InputError, build
from lightyear_jax.data.dataset import Subset
from lightyear_jax.data.readers import ready_made
from lightyear_jax.host import machine
from tests.data.files import idx_bytes, load, names, noise

X, Y = noise(6, 4, 4), np.arange(6, dtype=np.uint8) % 2


def test_the_bundled_set_is_the_first_of_each_class(full_fashion_mnist):
    mini, full = load("fashion_mnist_mini"), load("fashion_mnist")
    assert np.bincount(full.subset).tolist() == [60_000, 0, 10_000]
    for subset, count in {Subset.TRAIN: 800, Subset.TEST: 200}.items():
        for label in range(10):
            ours, theirs = (d.x[(d.subset == subset) & (d.y == label)] for d in (mini, full))
            np.testing.assert_array_equal(ours, theirs[:count])


def write_femnist(folder):
    with tarfile.open(folder / "fed_emnist.tar.bz2", "w:bz2") as archive:
        for split, writers in {
            "test": {"f1": [4], "f2": [5]},
            "train": {"f1": [0, 1], "f2": [2, 3]},
        }.items():
            with h5py.File(path := folder / f"fed_emnist_{split}.h5", "w") as file:
                for writer, rows in writers.items():
                    file[f"examples/{writer}/pixels"] = np.float32(X[rows] / 255)
                    file[f"examples/{writer}/label"] = np.int32([10, 36])[Y[rows]]
            archive.add(path, path.name)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    (served := tmp_path / "served").mkdir()
    for name, array in zip(ready_made.FILES["fashion_mnist"], [X, Y] * 2, strict=True):
        (served / name).write_bytes(gzip.compress(idx_bytes(array)))
    for name, labels in {
        "breastmnist_64": Y[:, None],
        "chestmnist": np.eye(14, dtype="u1")[Y],
    }.items():
        kinds = {"images": X, "labels": labels}.items()
        np.savez(
            served / name, **{f"{s}_{k}": a for s in ("train", "val", "test") for k, a in kinds}
        )
    write_femnist(served)
    for name in ("fashion_mnist", "breastmnist_64", "chestmnist", "femnist"):
        hashes = {f: hashlib.md5((served / f).read_bytes()) for f in ready_made.FILES[name]}
        monkeypatch.setitem(
            ready_made.FILES, name, {f: [f"md5:{h.hexdigest()}"] for f, h in hashes.items()}
        )
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setattr(ready_made, "DEBIAN", tmp_path / "absent")
    monkeypatch.setenv("LIGHTYEAR_CACHE", str(tmp_path / "cache"))
    for family in ready_made.ADDRESSES:
        monkeypatch.setenv(
            f"LIGHTYEAR_{family.upper()}_URL", f"http://127.0.0.1:{server.server_port}"
        )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield served
    server.shutdown()
    server.server_close()


def test_femnist_has_a_client_a_writer(mirror, capfd):
    dataset = load("femnist")
    np.testing.assert_array_equal(dataset.x[..., 0], X, strict=True)
    assert names(dataset.y, dataset.classes) == ["A", "a"] * 3
    method, federation = build({"data.source": "femnist", "method.name": "fedavg"})
    assert (method.clients, federation.test.size.tolist()[:2]) == (2, [1, 1])
    assert "Caldas" in capfd.readouterr().err


def test_medmnist_has_its_publishers_names(mirror, lightyear):
    dataset = load("breastmnist_64")
    assert (dataset.classes, dataset.y.tolist()) == (("malignant", "normal, benign"), [0, 1] * 9)
    assert (load("chestmnist").task, load("chestmnist").classes[1]) == (
        "multilabel",
        "cardiomegaly",
    )
    shown = lightyear(
        "check",
        "data.source=BreastMNIST_64",
        "data.clients=1",
        "data.partition=iid",
        "method.name=local",
    )[1]
    assert "Yang et al." in shown
    assert "CC BY 4.0" in shown


def test_a_download_is_kept_until_it_is_damaged(mirror, tmp_path):
    first = load("fashion_mnist")
    next((tmp_path / "cache" / "fashion_mnist").iterdir()).write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="fails its checksum"):
        assert load("fashion_mnist").digest == first.digest
    shutil.rmtree(mirror)
    assert load("fashion_mnist").digest == first.digest


def test_a_wrong_or_missing_download_is_refused(mirror, tmp_path):
    (mirror / "chestmnist.npz").write_bytes(b"something else")
    with pytest.raises(InputError, match="does not match the known hash"):
        load("chestmnist")
    with pytest.raises(InputError, match=r"Cannot fetch .* Set LIGHTYEAR_MEDMNIST_URL"):
        load("bloodmnist")
    assert not list((tmp_path / "cache").glob("medmnist/*"))


@pytest.mark.parametrize("written", [str, lambda path: path.as_uri()], ids=["path", "url"])
def test_a_copy_on_the_disk(mirror, monkeypatch, written):
    monkeypatch.setenv("LIGHTYEAR_FASHION_MNIST_URL", written(mirror))
    assert load("fashion_mnist").y.tolist() == [0, 1] * 6


def test_what_cannot_fit_is_refused_before_it_is_fetched_or_resized(mirror, monkeypatch):
    monkeypatch.setattr(machine, "ram_bytes", lambda: 10**9)
    with pytest.raises(InputError, match=r"pathmnist_224 would take 32.3 GB"):
        load("pathmnist_224")
    with pytest.raises(InputError, match=r"10,000 samples of 200×200×1 are 400 MB.*data\.size"):
        load("fashion_mnist_mini", size=200)
