"""Weights as timm and transformers publish them, with the normalisation that they expect."""

import functools
import math
import operator
import re
from collections.abc import Mapping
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
from lightyear_jax.host import files
from lightyear_jax.models.weights import tensors
from lightyear_jax.models.weights.namings import NAMINGS

_SETTINGS = ("config.json", "preprocessor_config.json")
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_SPARE = re.compile(r"\.num_batches_tracked$|^pooler\.")  # a counter, and a head for pretraining
_PLAIN = re.compile(r"(resnet|densenet|efficientnet_b)\d+")  # not tf_…, which pads otherwise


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
    stored = {name.removeprefix("vit."): array for name, array in tensors.read(file).items()}
    weights, unused = {}, {name for name in stored if not _SPARE.search(name)}
    for path, wanted in traverse_util.flatten_dict(shapes).items():
        name = NAMINGS[model](".".join([*path[1:-1], _LEAVES.get(path[-1], path[-1])]), stored)
        unused.discard(name)
        if path[1] == "head" and not head:
            continue
        array = _converted(stored[name], path[-1], wanted.shape) if name in stored else None
        if array is None:
            raise InputError(
                f"{file} has no tensor {name} that fits {model}'s {wanted.shape}. "
                "Give weights of this architecture, and leave its size options unset."
            )
        weights[path] = array.astype(wanted.dtype)
    if unused:
        refuse_new(
            f"{file} is of another architecture: {model} has no place for {len(unused)} of its "
            f"tensors, such as {min(unused)}. Give weights of {model}, or the [model] options "
            "that match them, such as model.depths."
        )
    return dict(traverse_util.unflatten_dict(weights))


def check_settings(folder: Path, model: str, options: Mapping[str, Any]) -> None:
    """Refuse weights whose tensors may fit, but which their publisher computes with otherwise."""
    settings = _settings(folder)
    ours = {"model_type": "vit", "hidden_act": "gelu", "num_attention_heads": options.get("heads")}
    for key, value in ours.items() if model == "vit" else ():
        if settings.get(key, value) != value:
            remedy = "Set model.heads to that" if "heads" in key else "Give other weights"
            refuse_new(f"The weights have {key} = {settings[key]}, and vit has {value}. {remedy}.")
    if (stated := settings.get("architecture")) and not _PLAIN.fullmatch(str(stated)):
        refuse_new(
            f"The weights are of the architecture {stated}, which is not the plain {model}. "
            f"Give weights of {model}."
        )


def normalisation(folder: Path, channels: int) -> NDArray[Any] | None:
    """[2, channels]: the mean and deviation, on a scale of 0 to 1, that the files beside state."""
    settings = _settings(folder)
    timm = settings.get("pretrained_cfg") or {}
    pair = [timm.get(key) or settings.get(f"image_{key}") for key in ("mean", "std")]
    if None in pair:
        return None
    stated = np.array(pair, float).reshape(2, -1)
    return (
        stated if stated.shape[1] == channels else stated.mean(1, keepdims=True).repeat(channels, 1)
    )


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in filter(Path.is_file, (folder / name for name in _SETTINGS)):
        settings |= found if isinstance(found := files.read_json(file), dict) else {}
    return settings


@functools.cache
def _fetched(repository: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        file = Path(hf_hub_download(repository, "model.safetensors"))
        for name in _SETTINGS:
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(repository, name)
    except Exception as error:
        raise InputError(
            f"model.pretrained: cannot fetch model.safetensors of {repository} from Hugging Face "
            f"({type(error).__name__}). Check the name, or give the path of a downloaded file."
        ) from error
    return file


def _converted(array: NDArray[Any], leaf: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
    if leaf == "kernel":
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        if array.ndim == len(shape) == 4 and (array.shape[2], shape[2]) == (3, 1):
            array = array.sum(axis=2, keepdims=True)  # the same as feeding grey to each channel
    if leaf == "positions" and array.shape != shape and array.shape[-1] == shape[-1]:
        array = _resized_positions(array, shape[1] - 1)
    # Axes may be split, as attention's are into heads, but never swapped.
    theirs, ours = ({1, *accumulate(sides, operator.mul)} for sides in (array.shape, shape))
    is_split = array.ndim != len(shape) and theirs <= ours and max(theirs) == max(ours)
    return array.reshape(shape) if is_split or array.shape == shape else None


def _resized_positions(positions: NDArray[Any], patches: int) -> NDArray[Any]:
    old, new, width = math.isqrt(positions.shape[1] - 1), math.isqrt(patches), positions.shape[2]
    if new * new != patches:
        raise InputError("A pretrained ViT needs square images. Set data.size to one number.")
    grid = jax.image.resize(positions[0, 1:].reshape(old, old, width), (new, new, width), "cubic")
    return np.concatenate([positions[:, :1], np.asarray(grid).reshape(1, -1, width)], axis=1)
