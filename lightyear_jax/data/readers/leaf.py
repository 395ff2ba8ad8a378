"""LEAF's JSON files, such as FEMNIST's and Shakespeare's."""

import dataclasses
import math
import re
from pathlib import Path

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import tokens
from lightyear_jax.data.dataset import (
    ROLE_NAMES,
    SHRINK,
    Dataset,
    Role,
    Rows,
    encode,
    natural_order,
)
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import cache, targets
from lightyear_jax.data.readers.arrays import from_arrays
from lightyear_jax.host import files, machine, progress

_LAYOUT = "Give LEAF's users, num_samples and user_data, with an x and a y for each user."


def files_in(source: Path) -> list[tuple[Path, Role]]:
    """The JSON files in `source`, or in its train, val and test folders."""
    if source.is_file():
        return [(source, Role.TRAIN)]
    folders = [(source / name, role) for name, role in ROLE_NAMES.items()]
    found = [(file, role) for folder, role in folders for file in folder.glob("*.json")]
    found = found or [(file, Role.TRAIN) for file in source.glob("*.json")]
    return sorted(found, key=lambda item: (item[1], natural_order(item[0].name)))


def find(folder: Path) -> Path | None:
    """The folder of LEAF's files. Its scripts leave them under data/, beside the raw images."""
    for place in (folder, folder / "data", folder / "all_data", folder / "data" / "all_data"):
        if place.is_dir() and (files := files_in(place)):
            with files[0][0].open("rb") as file:
                if re.search(rb'"(users|num_samples|user_data)"\s*:', file.read(4096)):
                    return place
    return None


def read(source: Path, options: DataOptions) -> Dataset:
    files = files_in(source)
    paths = (file for file, _ in files)
    return cache.cached(paths, options.reading, lambda: _decode(files, options, source))


def _decode(files: list[tuple[Path, Role]], options: DataOptions, source: Path) -> Dataset:
    largest = max(file.stat().st_size for file, _ in files)
    machine.require_ram(8 * largest, f"Parsing the largest file of {source}", SHRINK)
    images, labels, sites, roles = [], [], [], []
    with progress.bars() as bars:
        for file, role in bars.track(files, description="Reading LEAF files"):
            for user, x, y in _users(file, bool(options.tokens)):
                images.append(x)
                labels.append(y)
                # LEAF's splits of all_data_3 are called all_data_3_niid_0_keep_0_train_9.
                site = user if options.leaf_client == "user" else file.stem.split("_niid")[0]
                sites += [site] * len(y)
                roles += [role] * len(y)
    if images and all(x.dtype == object for x in images):
        texts, y = np.concatenate(images).tolist(), np.concatenate(labels)
        return _of_texts(texts, y, sites, np.array(roles, np.int8), options, source)
    if len({x.shape[1:] for x in images}) != 1:
        raise InputError(f"{source} holds no images, or images of several sizes. Give one size.")
    if any(x.dtype != np.uint8 for x in images):
        images = [x / np.float32(255) if x.dtype == np.uint8 else x for x in images]
    arrays = {"x": np.concatenate(images), "y": np.concatenate(labels), "site": sites}
    dataset = from_arrays(arrays, str(source), options)
    return dataclasses.replace(dataset, role=np.array(roles, np.int8))


def _of_texts(
    texts: list[str], y: Rows, sites: list[str], roles: Rows, options: DataOptions, source: Path
) -> Dataset:
    """A character is a token. If each label is one too, every character is a class."""
    is_next = y.dtype.kind == "U" and bool(np.all(np.char.str_len(y) == 1))
    machine.require_ram(12 * sum(map(len, texts)), f"The characters of {source}", SHRINK)
    alphabet = "".join(sorted(set("".join([*texts, *(y.tolist() if is_next else ())]))))
    if is_next:
        y, classes = tokens.of_text(y.tolist(), alphabet)[:, 0], tuple(alphabet)
    else:
        y, classes = targets.of_array(y, options, str(source))
    coding = {"alphabet": alphabet, "vocabulary": len(alphabet)}
    return Dataset(tokens.of_text(texts, alphabet), y, roles, classes, *encode(sites), None, coding)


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
