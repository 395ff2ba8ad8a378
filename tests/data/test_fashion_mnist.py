import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from lightyear_jax import InputError
from lightyear_jax.data.dataset import Role
from lightyear_jax.data.readers import fashion_mnist
from tests.data.files import idx_bytes, load, noise


def test_the_bundled_set_is_the_first_of_each_class(full_fashion_mnist):
    mini, full = load("fashion_mnist_mini"), load("fashion_mnist")
    assert np.bincount(full.role).tolist() == [60_000, 0, 10_000]
    for role, count in {Role.TRAIN: 800, Role.TEST: 200}.items():
        for label in range(10):
            ours, theirs = (d.x[(d.role == role) & (d.y == label)] for d in (mini, full))
            np.testing.assert_array_equal(ours, theirs[:count])


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that a server on loopback offers as Fashion-MNIST."""
    served = tmp_path / "served"
    served.mkdir()
    contents = {"x": idx_bytes(noise(4, 2, 2)), "y": idx_bytes(np.arange(4, dtype=np.uint8))}
    files = {key: (f"{key}.gz", hashlib.sha256(raw).hexdigest()) for key, raw in contents.items()}
    for key, raw in contents.items():
        (served / f"{key}.gz").write_bytes(gzip.compress(raw))
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setattr(fashion_mnist, "FILES", files)
    monkeypatch.setattr(fashion_mnist, "DEBIAN", tmp_path / "absent")
    monkeypatch.setenv("LIGHTYEAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LIGHTYEAR_FASHION_MNIST_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield served
    server.shutdown()
    server.server_close()


def test_a_download_is_cached(mirror):
    first = load("fashion_mnist")
    (mirror / "x.gz").unlink()
    assert load("fashion_mnist").digest == first.digest


def test_a_damaged_cache_is_downloaded_again(mirror, tmp_path):
    first = load("fashion_mnist")
    (tmp_path / "cache" / "fashion_mnist" / "y.gz").write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="fails its checksum"):
        assert load("fashion_mnist").digest == first.digest


def test_a_wrong_or_missing_download_is_refused(mirror, tmp_path):
    (mirror / "x.gz").write_bytes(gzip.compress(b"something else"))
    with pytest.raises(InputError, match="fails its checksum"):
        load("fashion_mnist")
    (mirror / "x.gz").unlink()
    with pytest.raises(InputError, match=r"Cannot download .* Install Debian's"):
        load("fashion_mnist")
    assert not list((tmp_path / "cache").glob("*/*"))


def test_a_mirror_may_be_a_folder(mirror, monkeypatch):
    monkeypatch.setenv("LIGHTYEAR_FASHION_MNIST_URL", mirror.as_uri())
    assert load("fashion_mnist").y.tolist() == [0, 1, 2, 3]
