"""Rows of integer tokens, which reach a model as they are."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Dataset, Rows

MOST = 2**24  # float32, in which features are held, is exact up to here


def may_be(dataset: Dataset) -> bool:
    return dataset.inputs == "features" and are_valid(dataset.x, MOST)


def are_valid(x: Rows, vocabulary: int) -> bool:
    is_whole = x.dtype.kind in "ui" or (x.dtype.kind == "f" and np.array_equal(x, np.floor(x)))
    return bool(is_whole and x.min() >= 0 and x.max() < vocabulary)


def of_features(dataset: Dataset) -> Dataset:
    if not may_be(dataset) or any(dataset.coding.get("columns", {}).values()):
        raise InputError(
            f"data.tokens needs rows of whole numbers from 0 to {MOST - 1:,}, and the data "
            f"is other {dataset.inputs}. Unset it."
        )
    x = dataset.x[:, 0, 0].astype(np.int32)
    coding = {key: one for key, one in dataset.coding.items() if key != "scales"} | vocabulary_of(x)
    return dataclasses.replace(dataset, x=x, white=None, coding=coding)


def vocabulary_of(x: Rows) -> dict[str, int]:
    return {"vocabulary": int(x.max()) + 1}


def of_text(texts: Sequence[str], alphabet: str) -> Rows:
    """[texts, length] places in the sorted `alphabet`."""
    if len(lengths := set(map(len, texts))) > 1:
        raise InputError(
            f"The texts have {min(lengths)} to {max(lengths)} characters. Give them one length."
        )
    joined = "".join(texts)
    if unknown := set(joined) - set(alphabet):
        raise InputError(f"The training texts have no {min(unknown)!r}. Replace it.")
    places = joined.translate({ord(letter): place for place, letter in enumerate(alphabet)})
    points = np.frombuffer(places.encode("utf-32-le", "surrogatepass"), "<i4")
    return points.astype(np.int32).reshape(len(texts), -1)
