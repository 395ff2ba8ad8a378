"""Fashion-MNIST (Zalando Research, MIT licence): the bundled subset, and the full set."""

import gzip
import hashlib
import os
import zlib
from importlib import resources
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.readers import idx
from lightyear_jax.data.readers.arrays import from_arrays, read_npz
from lightyear_jax.host import machine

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
    folder = machine.cache_folder() / "fashion_mnist"
    url = f"{os.environ.get('LIGHTYEAR_FASHION_MNIST_URL', MIRROR).rstrip('/')}/{name}"
    on_disk = [Path(url2pathname(urlsplit(url).path))] if url.startswith("file:") else []
    for path in filter(Path.is_file, (folder / name, DEBIAN / name, *on_disk)):
        if _is_intact(path, checksum):
            return path
        warn(f"{path} fails its checksum, so it is not used.")
    remedy = f"Install Debian's dataset-fashion-mnist, or put the file in {folder}."
    (folder / name).unlink(missing_ok=True)
    import pooch  # slow to import

    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(url, None, name, folder)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot download {url} ({error}). {remedy}") from None
    if not _is_intact(folder / name, checksum):
        (folder / name).unlink()
        raise InputError(f"The download of {url} fails its checksum. {remedy}")
    return folder / name


def _is_intact(path: Path, checksum: str) -> bool:
    try:
        with gzip.open(path) as file:
            return hashlib.sha256(file.read(_LARGEST_FILE)).hexdigest() == checksum
    except (OSError, EOFError, zlib.error):
        return False
