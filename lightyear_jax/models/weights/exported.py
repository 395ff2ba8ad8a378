"""Our own safetensors: a model's leaves by their names, and what its inputs and outputs mean."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.core.trees import Variables
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.weights import tensors

_MARK, _VERSION = "lightyear_format", 2


def as_bytes(leaves: Mapping[str, Any], about: Mapping[str, Any]) -> bytes:
    """Each value of the metadata is JSON."""
    arrays = {name: np.array(leaf, order="C") for name, leaf in leaves.items()}
    return save(arrays, {key: json.dumps(one) for key, one in {_MARK: _VERSION, **about}.items()})


def about(file: Path) -> dict[str, Any] | None:
    """The metadata, or None if the file is not one of ours."""
    if _MARK not in (found := tensors.metadata(file)):
        return None
    if found[_MARK] not in map(str, range(1, _VERSION + 1)):
        raise InputError(f"{file} was written by a later release. Upgrade lightyear_jax.")
    return {key: json.loads(value) for key, value in found.items()}


def read(
    file: Path, model: Model, theirs: list[str], classes: Sequence[str]
) -> tuple[Variables, list[int] | None]:
    """The variables, and each of `classes`' place among `theirs`; None if the head is left out."""
    stored, wanted = tensors.read(file), trees.named_leaves(model.shapes)
    head = [] if theirs == list(classes) else [f"params/{n}" for n in model.final_parameters]
    for name in sorted(stored.keys() | wanted.keys()):
        shapes = [side[name].shape if name in side else "absent" for side in (stored, wanted)]
        if shapes[0] != shapes[1] and name not in head:
            raise InputError(
                f"{file} holds another model: {name} is {shapes[0]} there, and {shapes[1]} here. "
                "Give the [model] options, data.size and data.channels of the run that it is from."
            )
    order = _order(theirs, classes)
    fits = all(name in stored and stored[name].shape == wanted[name].shape for name in head)
    if order is None or not fits:
        warn(f"The head in {file} is for other outputs than the data's, so a new one is trained.")
        stored, order = {name: array for name, array in stored.items() if name not in head}, None
    else:
        stored |= {name: _reordered(stored[name], order) for name in head}
    return dict(trees.rebuilt(model.shapes, map(stored.get, wanted))), order


def _order(theirs: Sequence[str], ours: Sequence[str]) -> list[int] | None:
    """Names match whatever their case, unless that tells two of them apart."""
    for spell in (str, str.casefold):
        places = {spell(name): place for place, name in enumerate(theirs)}
        if sorted(places) == sorted(map(spell, ours)):
            return [places[spell(name)] for name in ours]
    return None


def _reordered(array: NDArray[Any], order: list[int]) -> NDArray[Any]:
    if array.shape[-1:] == (1,) and order == [1, 0]:  # one logit, for the second class
        return -array
    return array[..., order] if array.shape[-1:] == (len(order),) else array
