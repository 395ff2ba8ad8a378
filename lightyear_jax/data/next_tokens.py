"""Labels that give the next token at each position of a row, and the padding among them."""

import dataclasses
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import tokens
from lightyear_jax.data.dataset import Dataset, Rows
from lightyear_jax.data.options import DataOptions

PADDING = tokens.MOST
"""The label of a position that no loss or score counts. No model has so many logits."""

_LEAST_PADDED_ROWS, _MOST_TOKENS = 3, 1_000_000


def are_meant(x: Rows, y: Any, options: DataOptions) -> bool:
    """Whether the config says so, or else the labels are the inputs, moved by one or not at all."""
    if options.task or not _fit(x, y):
        return options.task == "next_token"
    return bool(x.max() > 1 and (_agree(y[:, :-1], x[:, 1:]) or _agree(y, x)))


def dataset_of(x: Rows, y: Any, options: DataOptions, origin: str) -> Dataset:
    """Labels that are the inputs, as Hugging Face keeps them, are moved by one here."""
    if not _fit(x, y):
        raise InputError(
            "data.task = next_token needs [rows, length] whole numbers as inputs and as labels. "
            f"Each row of {origin} has the shape {x.shape[1:]}, and its label {np.shape(y[0])}. "
            "Give the same tokens as both, and they are moved by one."
        )
    x, y = x.astype(np.int32), y.astype(np.int32)
    is_moved = _agree(y[:, :-1], x[:, 1:])
    if not is_moved and _agree(y, x):
        y, is_moved = np.pad(y[:, 1:], [(0, 0), (0, 1)], constant_values=-1), True
    ignored = _listed(options) if options.ignore is not None else _padding(x, y, origin)
    fillers = x[(y[:, -2:] < 0).all(1) & (x[:, -1] == x[:, -2]), -1]  # whose labels mark them
    padding = ignored or ([int(np.bincount(fillers).argmax())] if len(fillers) else [])
    y = np.where((y < 0) | np.isin(y, ignored), PADDING, y)
    if not (is_scored := (y != PADDING).any(1)).all():
        raise InputError(f"Row {is_scored.argmin()} of {origin} has only padding. Remove it.")
    vocabulary = 1 + int(max(x.max(), y[y != PADDING].max()))
    if vocabulary > _MOST_TOKENS:
        raise InputError(f"{origin} has the token {vocabulary - 1:,}. Number the tokens from 0.")
    coding = {"vocabulary": vocabulary, "padding": padding, "is_causal": is_moved}
    return Dataset(x, y, tuple(map(str, range(vocabulary))), coding=coding)


def widened(dataset: Dataset, size: object) -> Dataset:
    """With a class for each token of a model whose vocabulary has that `size`."""
    if not (isinstance(size, int) and len(dataset.classes) < size <= _MOST_TOKENS):
        return dataset
    coding = dataset.coding | {"vocabulary": size}
    return dataclasses.replace(dataset, classes=tuple(map(str, range(size))), coding=coding)


def _fit(x: Rows, y: Any) -> bool:
    is_alike = isinstance(y, np.ndarray) and x.ndim == 2 and x.shape == y.shape and x.shape[1] > 1
    if not (is_alike and y.dtype.kind in "iuf" and tokens.are_valid(x, tokens.MOST)):
        return False
    return tokens.are_valid(np.maximum(y, 0), tokens.MOST)


def _agree(labels: Rows, inputs: Rows) -> bool:
    """Wherever there is a label. Rows that were padded one by one may differ where they end."""
    differences = np.count_nonzero((labels != inputs) & (labels >= 0), axis=1)
    return bool(differences.max() <= 1 and 4 * differences.sum() < np.count_nonzero(labels >= 0))


def _listed(options: DataOptions) -> list[int]:
    if not all(not isinstance(one, str) and one % 1 == 0 for one in options.ignore or ()):
        raise InputError("data.ignore lists the tokens of padding. Give whole numbers.")
    return [int(one) for one in options.ignore or ()]


def _padding(x: Rows, y: Rows, origin: str) -> list[int]:
    """The token that fills the ends of rows, if it is the label of no other position."""
    varied = x[(x != x[:, :1]).any(1)]
    ends = [side[side[:, 0] == side[:, 1], 0] for side in (varied, varied[:, ::-1])]
    kinds, rows = np.unique(np.concatenate(ends), return_counts=True)
    if not len(kinds) or rows.max() < _LEAST_PADDED_ROWS:
        return []
    token = int(kinds[rows.argmax()])
    is_token, is_other = y == token, (y != token) & (y >= 0)
    has_begun = np.maximum.accumulate(x != token, 1)
    inside = is_token & has_begun & np.maximum.accumulate(is_other[:, ::-1], 1)[:, ::-1]
    if (is_token & ~inside).sum(1).max() < 2:  # negative labels have marked it already
        return []
    if not inside.any():
        return [token]
    # In running text, a token is doubled at the ends of rows about as often as anywhere.
    by_chance = 2 * len(y) * np.mean(inside[:, 1:] & inside[:, :-1])
    if rows.max() > 5 * by_chance + 2 * _LEAST_PADDED_ROWS:
        raise InputError(
            f"The token {token} fills the ends of {rows.max():,} rows of {origin}, as padding "
            f"would, but occurs within rows too. Set data.ignore = [{token}] if it is padding, or "
            "[] if it is not; or give the label -100 to the padded positions."
        )
    return []
