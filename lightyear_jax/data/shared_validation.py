"""The server's validation set."""

import numpy as np

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.core.keys import host_rng
from lightyear_jax.data.dataset import IGNORED, Dataset, Role, Rows
from lightyear_jax.data.labels import class_named
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import conform_dataset, white
from lightyear_jax.data.splits import Assignment


def select(
    dataset: Dataset,
    external: Dataset | None,
    assignment: Assignment,
    options: DataOptions,
    seed: int,
) -> tuple[Rows, Rows]:
    """Images and labels: another source's, else the holdout, else all clients' validation rows."""
    if external is not None:
        x, y = _translated(external, dataset, options)
    else:
        pooled = np.unique(np.concatenate(assignment.validation))
        rows = assignment.holdout if len(assignment.holdout) else pooled
        x, y = dataset.x[rows], dataset.y[rows]
    if not len(y):
        raise InputError(
            "The method needs shared validation data, and there is none. Give data.split a "
            "validation share, or set data.holdout or data.validation_source."
        )
    if options.imbalance == 1:
        return x, y
    if dataset.segmentation:
        raise InputError("data.imbalance needs class labels, and the data has masks. Unset it.")
    rng = host_rng(seed, "imbalance")
    pools = [rng.permutation(np.flatnonzero(y == label)) for label in np.unique(y)]
    counts = max(map(len, pools)) * np.geomspace(1, options.imbalance, len(pools))
    kept = np.concatenate([pool[: max(1, round(n))] for pool, n in zip(pools, counts, strict=True)])
    return x[kept], y[kept]


def _translated(external: Dataset, dataset: Dataset, options: DataOptions) -> tuple[Rows, Rows]:
    if external.segmentation != dataset.segmentation:
        raise InputError(
            "data.validation_source is for another task. Give labels, or masks, in both."
        )
    given = options.label_map or {name: name for name in external.classes}
    mapping = {class_named(name, external) or name: target for name, target in given.items()}
    for name in mapping.keys() - set(external.classes):
        remedy = suggest(name, external.classes)
        raise InputError(f"data.label_map: the validation source has no class {name}. {remedy}")
    codes = np.array([_code(name, mapping.get(name), dataset) for name in external.classes])
    external = conform_dataset(external, dataset.x.shape[1:3], dataset.x.shape[3])
    rows = np.flatnonzero(external.role != Role.TEST)
    if dataset.segmentation:
        codes = np.pad(codes, (0, IGNORED + 1 - len(codes)), constant_values=IGNORED)
    y = codes[external.y[rows]]
    kept = (y >= 0).reshape(len(y), -1).all(axis=1)
    x = external.x[rows[kept]]
    ours, theirs = white(dataset.x) or 1, white(external.x) or 1
    if x.dtype != dataset.x.dtype or ours != theirs:
        x = x.astype(np.float32) * (ours / theirs)
    return x, y[kept].astype(dataset.y.dtype)


def _code(name: str, target: int | str | None, dataset: Dataset) -> int:
    if target == "drop":
        return -1
    if own := class_named(str(target), dataset):
        return dataset.classes.index(own)
    raise InputError(
        f"The validation source's class {name} maps to no class of the data. In data.label_map, "
        f"map it to 'drop' or to one of: {', '.join(dataset.classes)}."
    )
