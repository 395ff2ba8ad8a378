"""Fashion-MNIST (Zalando Research, MIT licence): the bundled subset, and the full set."""

import gzip
import hashlib
import http.client
import io
import os
import urllib.request
import zlib
from importlib import resources
from pathlib import Path

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.readers import idx
from lightyear_jax.data.readers.arrays import from_arrays, read_npz
from lightyear_jax.host import files, machine

MIRROR = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
# The checksums are of the decompressed bytes, since Debian recompressed the files.
FILES = {
    "x": (
        "train-images-idx3-ubyte.gz",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    "y": (
        "train-labels-idx1-ubyte.gz",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    "x_test": (
        "t10k-images-idx3-ubyte.gz",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    "y_test": (
        "t10k-labels-idx1-ubyte.gz",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
}
_LARGEST_FILE = 48_000_000


def mini() -> Dataset:
    """The first 800 training and 200 test images of each class."""
    bundled = resources.files("lightyear_jax.data") / "bundled" / "fashion_mnist_mini.npz"
    with resources.as_file(bundled) as path:
        return read_npz(path)


def full() -> Dataset:
    arrays = {key: idx.read(_locate(*file)) for key, file in FILES.items()}
    return from_arrays(arrays, "fashion_mnist")


def _locate(name: str, checksum: str) -> Path:
    cached = machine.cache_folder() / "fashion_mnist" / name
    for path in (cached, DEBIAN / name):
        if path.is_file():
            if _is_intact(path.read_bytes(), checksum):
                return path
            warn(f"{path} fails its checksum, so it is not used.")
    url = f"{os.environ.get('LIGHTYEAR_FASHION_MNIST_URL', MIRROR).rstrip('/')}/{name}"
    remedy = f"Install Debian's dataset-fashion-mnist, or put the file in {cached.parent}."
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content = response.read(_LARGEST_FILE)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download {url} ({error}). {remedy}") from None
    if not _is_intact(content, checksum):
        raise InputError(f"The download of {url} fails its checksum. {remedy}")
    cached.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(cached, content)
    return cached


def _is_intact(packed: bytes, checksum: str) -> bool:
    try:
        with gzip.open(io.BytesIO(packed)) as file:
            return hashlib.sha256(file.read(_LARGEST_FILE)).hexdigest() == checksum
    except (OSError, EOFError, zlib.error):
        return False
