"""The server's validation set."""

import numpy as np

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.core.keys import host_rng
from lightyear_jax.core.tasks import Task
from lightyear_jax.data.dataset import IGNORED, Dataset, Rows, Subset
from lightyear_jax.data.labels import class_named
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import conform_dataset
from lightyear_jax.data.scales import unit_of
from lightyear_jax.data.splits import Assignment

_MEANINGS = ("columns", "alphabet", "window", "channels")


def select(
    dataset: Dataset,
    external: Dataset | None,
    assignment: Assignment,
    options: DataOptions,
    seed: int,
    by_client: bool = False,
) -> tuple[Rows, Rows]:
    """Images and labels: another source's, else the holdout, else all clients' validation rows.

    Those are in the source's order, or else `by_client`.
    """
    if external is not None:
        x, y = _translated(external, dataset, options)
    else:
        pooled, first = np.unique(np.concatenate(assignment.validation), return_index=True)
        pooled = pooled[np.argsort(first)] if by_client else pooled
        rows = assignment.holdout if len(assignment.holdout) else pooled
        x, y = dataset.x[rows], dataset.y[rows]
    if not len(y):
        raise InputError(
            "The method needs shared validation data, and there is none. Give data.split a "
            "validation share, or set data.holdout or data.validation_source."
        )
    if options.imbalance == 1:
        return x, y
    if dataset.task is not Task.CLASSIFICATION:
        raise InputError(
            f"data.imbalance needs class labels, and the data has {dataset.task.labels}. Unset it."
        )
    rng = host_rng(seed, "imbalance")
    pools = [rng.permutation(np.flatnonzero(y == label)) for label in np.unique(y)]
    counts = max(map(len, pools)) * np.geomspace(1, options.imbalance, len(pools))
    kept = np.concatenate([pool[: max(1, round(n))] for pool, n in zip(pools, counts, strict=True)])
    return x[kept], y[kept]


def _translated(external: Dataset, dataset: Dataset, options: DataOptions) -> tuple[Rows, Rows]:
    if external.task is not dataset.task or external.x.ndim != dataset.x.ndim:
        raise InputError(
            f"data.validation_source is for another task. Give {dataset.inputs} with "
            f"{dataset.task.labels} in both."
        )
    if any(external.coding.get(key) != dataset.coding.get(key) for key in _MEANINGS) or (
        dataset.inputs == "tokens" and external.coding["vocabulary"] > dataset.coding["vocabulary"]
    ):
        raise InputError(
            "data.validation_source has other columns, categories, tokens or windows than the "
            "data. Join the two with a split column, or use data.holdout."
        )
    if dataset.inputs != "tokens":
        external = conform_dataset(external, dataset.x.shape[1:-1], dataset.x.shape[-1])
    rows = np.flatnonzero(external.subset != Subset.TEST)
    if dataset.task is Task.NEXT_TOKEN:
        y = external.y[rows]
    elif dataset.task.picks_one_class:
        y = _codes(external, dataset, options)[external.y[rows]]
        kept = (y >= 0).reshape(len(y), -1).all(axis=1)
        rows, y = rows[kept], y[kept]
    else:
        y = external.y[rows][:, _columns(external, dataset, options)]
    x = external.x[rows]
    ours, theirs = unit_of(dataset), unit_of(external)
    if x.dtype != dataset.x.dtype or ours != theirs:
        x = x.astype(np.float32) * (ours / theirs)
    return x, y.astype(dataset.y.dtype)


def _columns(external: Dataset, dataset: Dataset, options: DataOptions) -> list[int]:
    """Where `external` has each of our labels or targets."""
    codes = _codes(external, dataset, options).tolist()
    for code, name in enumerate(dataset.classes):
        if codes.count(code) != 1:
            raise InputError(f"In data.label_map, map one of the validation source's to {name}.")
    return list(map(codes.index, range(len(dataset.classes))))


def _codes(external: Dataset, dataset: Dataset, options: DataOptions) -> Rows:
    """Our class for each of `external`'s, or -1 to drop it."""
    given = options.label_map or {name: name for name in external.classes}
    mapping = {class_named(name, external) or name: target for name, target in given.items()}
    for name in mapping.keys() - set(external.classes):
        remedy = suggest(name, external.classes)
        raise InputError(f"data.label_map: the validation source has no class {name}. {remedy}")
    codes = np.array([_code(name, mapping.get(name), dataset) for name in external.classes])
    if dataset.segmentation:
        codes = np.pad(codes, (0, IGNORED + 1 - len(codes)), constant_values=IGNORED)
    return codes


def _code(name: str, target: int | str | None, dataset: Dataset) -> int:
    if target == "drop":
        return -1
    if own := class_named(str(target), dataset):
        return dataset.classes.index(own)
    raise InputError(
        f"The validation source's class {name} maps to no class of the data. In data.label_map, "
        f"map it to 'drop' or to one of: {', '.join(dataset.classes)}."
    )
