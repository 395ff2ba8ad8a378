"""Weights as timm and transformers publish them, with the normalisation that they expect."""

import functools
import math
import operator
import re
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from numpy.typing import NDArray

from lightyear_jax.core.errors import InputError, refuse_new
from lightyear_jax.core.trees import Variables
from lightyear_jax.models.weights import architectures, tensors
from lightyear_jax.models.weights.architectures import KNOWN
from lightyear_jax.models.weights.namings import NAMINGS

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_SPARE = re.compile(r"\.num_batches_tracked$|^pooler\.|mask_token$")  # which only pretraining reads


def locate(source: str) -> Path:
    """The safetensors file of a local path or a Hugging Face repository."""
    path = Path(source)
    if not path.is_absolute():
        return _fetched(source)
    file = path / "model.safetensors" if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"model.pretrained: there is no file {file}. Correct the path.")
    return file


def read(file: Path, model: str, shapes: Variables, *, head: bool = False) -> Variables:
    """The weights in `file`, arranged as the variables `shapes`; without the head unless asked."""
    if model not in NAMINGS:
        raise InputError(
            f"{file} was not written by lightyear export. Others' weights load into "
            f"{', '.join(NAMINGS)}, not {model}. Unset model.pretrained."
        )
    stored = _with_projections_apart(tensors.read(file))
    is_smoothed = "encoder.layer.0.layer_scale1.lambda1" not in stored  # as all but DINOv2's are
    weights, unused = {}, {name for name in stored if not _SPARE.search(name)}
    for path, wanted in traverse_util.flatten_dict(shapes).items():
        name = NAMINGS[model](".".join([*path[1:-1], _LEAVES.get(path[-1], path[-1])]), stored)
        unused.discard(name)
        if path[1] == "head" and not head:
            continue
        array = stored.get(name)
        if array is not None and path[-1] == "positions" and array.shape[1:2] != wanted.shape[1:2]:
            array = _resized_positions(array, wanted.shape[1] - 1, is_smoothed)
        array = None if array is None else _converted(array, path[-1], wanted.shape)
        if array is None:
            raise InputError(
                f"{file} has no tensor {name} that fits {model}'s {wanted.shape}. "
                f"Leave its size options unset, or give other weights. {KNOWN}"
            )
        weights[path] = array.astype(wanted.dtype)
    if unused:
        refuse_new(
            f"{file} is of another architecture: {model} has no place for {len(unused)} of its "
            f"tensors, such as {min(unused)}. Give weights of {model}, or the [model] options "
            "that match them, such as model.depths."
        )
    return dict(traverse_util.unflatten_dict(weights))


def normalisation(folder: Path, channels: int) -> NDArray[Any] | None:
    """[2, channels]: the mean and deviation, on a scale of 0 to 1, that the files beside state."""
    settings = architectures.settings(folder)
    timm = settings.get("pretrained_cfg") or {}
    pair = [timm.get(key) or settings.get(f"image_{key}") for key in ("mean", "std")]
    if None in pair:
        return None
    stated = np.array(pair, float).reshape(2, -1)
    return (
        stated if stated.shape[1] == channels else stated.mean(1, keepdims=True).repeat(channels, 1)
    )


@functools.cache
def _fetched(repository: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        file = Path(hf_hub_download(repository, "model.safetensors"))
        for name in architectures.SETTINGS_FILES:
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(repository, name)
    except Exception as error:
        raise InputError(
            f"model.pretrained: cannot fetch model.safetensors of {repository} from Hugging Face "
            f"({type(error).__name__}). Check the name, or give the path of a downloaded file. "
            + KNOWN
        ) from error
    return file


def _with_projections_apart(stored: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """By bare names. timm keeps attention's query, key and value in one tensor."""
    found = {}
    for name, array in stored.items():
        parts = ("query", "key", "value") if ".qkv." in name else ("",)
        for part, piece in zip(parts, np.split(array, 3) if parts[0] else [array], strict=True):
            found[tensors.bare(name).replace(".qkv.", f".{part}.")] = piece
    return found


def _converted(array: NDArray[Any], leaf: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
    if leaf == "kernel":
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        if array.ndim == len(shape) == 4 and (array.shape[2], shape[2]) == (3, 1):
            array = array.sum(axis=2, keepdims=True)  # the same as feeding grey to each channel
    # Axes may be split, as attention's are into heads, but never swapped.
    theirs, ours = ({1, *accumulate(sides, operator.mul)} for sides in (array.shape, shape))
    is_split = array.ndim != len(shape) and theirs <= ours and max(theirs) == max(ours)
    return array.reshape(shape) if is_split or array.shape == shape else None


def _resized_positions(positions: NDArray[Any], patches: int, is_smoothed: bool) -> NDArray[Any]:
    old, new, width = math.isqrt(positions.shape[1] - 1), math.isqrt(patches), positions.shape[2]
    if new * new != patches:
        raise InputError("A pretrained ViT needs square images. Set data.size to one number.")
    grid = positions[0, 1:].reshape(old, old, width)
    if is_smoothed:
        grid = np.asarray(jax.image.resize(grid, (new, new, width), "cubic"))
    else:
        grid = np.einsum("ai,bj,ijc->abc", *[_bicubic(old, new)] * 2, grid, optimize=True)
    return np.concatenate([positions[:, :1], grid.reshape(1, -1, width)], axis=1)


def _bicubic(old: int, new: int) -> NDArray[Any]:
    """[new, old] weights of PyTorch's: Keys's kernel with a = −0.75, and the edges repeated."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return np.asarray((weights[..., None] * np.eye(old)[taps.clip(0, old - 1)]).sum(1))
