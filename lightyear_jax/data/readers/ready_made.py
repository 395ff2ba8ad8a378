"""Data sets by name: bundled, or fetched from their publishers and checked."""

import dataclasses
import json
import math
import os
import string
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.request import url2pathname

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import arrays
from lightyear_jax.data.table import Table
from lightyear_jax.host import machine, progress

_BUNDLED = Path(__file__).parents[1] / "bundled"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
ADDRESSES = {
    "fashion_mnist": "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    "femnist": "https://storage.googleapis.com/tff-datasets-public",
    "medmnist": "https://zenodo.org/records/10519652/files",
}
_CREDITS = {
    "fashion_mnist": "Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence",
    "femnist": "NIST Special Database 19, as prepared by LEAF (Caldas et al., 2018) and "
    "TensorFlow Federated; no licence is stated for the data",
    "medmnist": "MedMNIST v2, Yang et al., 2023, which names each set's own source; {licence}",
}
_MEDMNIST = {
    name if side == "28" else f"{name}_{side}": about | {"side": int(side), "md5": md5}
    for name, about in json.loads((_BUNDLED / "medmnist.json").read_text()).items()
    for side, md5 in about["md5"].items()
}
FILES: dict[str, dict[str, Sequence[str]]] = {
    "fashion_mnist_mini": {},
    "fashion_mnist": {  # the second checksums are of Debian's files, which it recompressed
        "train-images-idx3-ubyte.gz": (
            "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "md5:cf8536b0aa1a6ac5fa3f23001093305c",
        ),
        "train-labels-idx1-ubyte.gz": (
            "md5:25c81989df183df01b3e8a0aad5dffbe",
            "md5:10bea18fdb374794d4bb42e356e600c9",
        ),
        "t10k-images-idx3-ubyte.gz": (
            "md5:bef4ecab320f06d8554ea6380940ec79",
            "md5:f78720b4224f21cce2f2ccf2d7a94c9a",
        ),
        "t10k-labels-idx1-ubyte.gz": (
            "md5:bb300cfdad3c16e7a12a480ee83cd310",
            "md5:0d30e22e447f3c33dab9ed536400ac01",
        ),
    },
    "femnist": {
        "fed_emnist.tar.bz2": [
            "sha256:fe1ed5a502cea3a952eb105920bff8cffb32836b5173cb18a57a32c3606f3ea0"
        ]
    },
    **{name: {f"{name}.npz": [f"md5:{about['md5']}"]} for name, about in _MEDMNIST.items()},
}
"""Each set's files, with the checksums that they may have."""


def credit(name: str) -> str:
    return _CREDITS[_family(name)].format_map(_MEDMNIST.get(name, {}))


def files_of(name: str) -> list[Path]:
    if about := _MEDMNIST.get(name):  # before gigabytes are fetched
        shape = (about["side"],) * (3 if "3d" in name else 2) + (about["channels"],)
        machine.require_ram(2 * about["samples"] * math.prod(shape), name, "Take a smaller one.")
    found = [_fetched(name, *file) for file in FILES[name].items()]
    return found or [_BUNDLED / f"{name}.npz"]


def read(name: str, files: Sequence[Path], options: DataOptions, to_label: bool = False) -> Table:
    if name == "femnist":
        return _femnist(files[0])
    if name == "fashion_mnist":
        found = dict(zip(["x", "y", "x_test", "y_test"], map(arrays.read_idx, files), strict=False))
    else:
        found = arrays.read_npz(files[0], options)
    table = arrays.table_of(found, name, options, to_label)
    names = {"labels": _MEDMNIST[name]["classes"]} if name in _MEDMNIST else {}
    return dataclasses.replace(table, names=names)


def _family(name: str) -> str:
    return "medmnist" if name in _MEDMNIST else name.removesuffix("_mini")


def _fetched(name: str, file: str, checksums: Sequence[str]) -> Path:
    import pooch  # slow to import

    family, kind = _family(name), checksums[0].partition(":")[0]
    variable, folder = f"LIGHTYEAR_{family.upper()}_URL", machine.cache_folder() / family
    address = os.environ.get(variable, ADDRESSES[family]).rstrip("/")
    copy = Path(url2pathname(address.removeprefix("file://"))).expanduser()
    for path in filter(Path.is_file, (copy / file, folder / file, DEBIAN / file)):
        if f"{kind}:{pooch.file_hash(str(path), kind)}" in checksums:
            return path
        warn(f"{path} fails its checksum, so it is not used.")
    pooch.get_logger().setLevel("WARNING")
    progress.console.print(f"Fetching {file}. Credit: {credit(name)}.")
    with progress.bars() as bars:
        task = bars.add_task(f"bytes of {file}", total=None)
        bar: Any = SimpleNamespace(total=None, reset=lambda: bars.reset(task), close=lambda: None)
        bar.update = lambda count: bars.update(task, advance=count, total=bar.total)
        try:
            download = pooch.HTTPDownloader(progressbar=bar)
            return Path(
                pooch.retrieve(f"{address}/{file}", checksums[0], file, folder, None, download)
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot fetch {address}/{file} ({error}). Set {variable} to a folder or a mirror "
                "that has it."
                + " Or install Debian's dataset-fashion-mnist."
                * (family == "fashion_mnist")
            ) from None


def _femnist(archive: Path) -> Table:
    """A writer is a site, with a training and a test split."""
    import h5py  # slow to import

    x, y, sites, splits = [], [], list[str](), list[str]()
    with tarfile.open(archive, "r|bz2") as members, tempfile.TemporaryDirectory() as scratch:
        members.extractall(scratch, filter="data")
        for split in ("train", "test"):
            with h5py.File(Path(scratch, f"fed_emnist_{split}.h5")) as file:
                for writer, own in file["examples"].items():
                    x.append(np.rint(255 * own["pixels"][()]).astype(np.uint8))
                    y.append(own["label"][()])
                    sites += [writer] * len(y[-1])
                    splits += [split] * len(y[-1])
    columns = {"x": np.concatenate(x), "y": np.concatenate(y), "site": sites, "split": splits}
    classes = string.digits + string.ascii_uppercase + string.ascii_lowercase
    return Table("femnist", columns, "Row {} of femnist".format, {"y": tuple(classes)})
