"""LEAF's JSON files, such as FEMNIST's and Shakespeare's."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import tokens
from lightyear_jax.data.dataset import SHRINK, SUBSET_NAMES, Rows, Subset, natural_order
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.table import Table
from lightyear_jax.host import files, machine, progress

_LAYOUT = "Give LEAF's users, num_samples and user_data, with an x and a y for each user."


def files_in(source: Path) -> list[tuple[Path, Subset]]:
    """The JSON files in `source`, or in its train, val and test folders."""
    if source.is_file():
        return [(source, Subset.TRAIN)]
    folders = [(source / name, role) for name, role in SUBSET_NAMES.items()]
    found = [(file, role) for folder, role in folders for file in folder.glob("*.json")]
    found = found or [(file, Subset.TRAIN) for file in source.glob("*.json")]
    return sorted(found, key=lambda item: (item[1], natural_order(item[0].name)))


def find(folder: Path) -> Path | None:
    """The folder of LEAF's files. Its scripts leave them under data/, beside the raw images."""
    for place in (folder, folder / "data", folder / "all_data", folder / "data" / "all_data"):
        if place.is_dir() and (files := files_in(place)):
            with files[0][0].open("rb") as file:
                if re.search(rb'"(users|num_samples|user_data)"\s*:', file.read(4096)):
                    return place
    return None


def read(source: Path, options: DataOptions, to_label: bool = False) -> Table:
    found = files_in(source)
    largest = max(file.stat().st_size for file, _ in found)
    machine.require_ram(8 * largest, f"Parsing the largest file of {source}", SHRINK)
    images, labels, sites, splits = [], [], [], []
    with progress.bars() as bars:
        for file, subset in bars.track(found, description="Reading LEAF files"):
            for user, x, y in _users(file, bool(options.tokens)):
                images.append(x)
                labels.append(y)
                # LEAF's splits of all_data_3 are called all_data_3_niid_0_keep_0_train_9.
                site = user if options.leaf_client == "user" else file.stem.split("_niid")[0]
                sites += [site] * len(y)
                splits += [subset.name.lower()] * len(y)
    if len({x.shape[1:] for x in images}) != 1:
        raise InputError(f"{source} holds no images, or images of several sizes. Give one size.")
    if any(x.dtype == np.float32 for x in images):
        images = [x / np.float32(255) if x.dtype == np.uint8 else x for x in images]
    x, y = np.concatenate(images), np.concatenate(labels)
    names, coding = {}, dict[str, Any]()
    if x.dtype == object and to_label:
        x = x.astype(str)[:, None]
    elif x.dtype == object:  # a character is a token, and if each label is one, also a class
        is_next = y.dtype.kind == "U" and bool(np.all(np.char.str_len(y) == 1))
        machine.require_ram(12 * sum(map(len, x)), f"The characters of {source}", SHRINK)
        alphabet = "".join(sorted(set("".join([*x, *(y.tolist() if is_next else ())]))))
        x, coding = tokens.of_text(x.tolist(), alphabet), {"alphabet": alphabet}
        coding["vocabulary"] = len(alphabet)
        if is_next:
            y, names = tokens.of_text(y.tolist(), alphabet)[:, 0], {"y": tuple(alphabet)}
    columns = {"x": x, "y": y[:, 0] if y.shape[1:] == (1,) else y, "site": sites, "split": splits}
    return Table(str(source), columns, lambda row: f"Row {row} of {source}", names, coding=coding)


def _users(file: Path, are_tokens: bool) -> list[tuple[str, Rows, Rows]]:
    content = files.read_json(file)
    users = []
    try:
        if unlisted := content["user_data"].keys() - set(content["users"]):
            raise ValueError(f"users lacks {min(unlisted)}")
        for user, count in zip(content["users"], content["num_samples"], strict=True):
            rows = content["user_data"][user]["x"]
            is_text = all(isinstance(row, str) and row for row in rows)
            x = np.array(rows, object if is_text else np.float32)
            y = np.array(content["user_data"][user]["y"])
            if not len(x) == len(y) == count:
                raise ValueError(f"{user} has {len(x)} images and {len(y)} labels, not {count}")
            if not (is_text or np.isfinite(x).all()):
                raise ValueError(f"{user} has a NaN or infinite pixel")
            if count:
                users.append((user, x if is_text or are_tokens else _as_images(x), y))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is not LEAF data ({error!r}). {_LAYOUT}") from None
    return users


def _as_images(x: Rows) -> Rows:
    """Square images from flat rows, and bytes from the multiples of 1/255 that LEAF stores."""
    if x.ndim == 2 and (side := math.isqrt(x.shape[1])) ** 2 == x.shape[1]:
        x = x.reshape(-1, side, side)
    levels = np.rint(255 * x)
    exact = np.abs(255 * x - levels).max() < 0.02 and 0 <= levels.min() <= levels.max() <= 255
    return levels.astype(np.uint8) if exact else x
