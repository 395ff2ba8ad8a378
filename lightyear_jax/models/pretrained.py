"""Pretrained ResNet (timm) and ViT (transformers) weights, read from safetensors."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from numpy.typing import NDArray

from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Variables

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_VIT_LAYERS = {
    r"token": "embeddings.cls_token",
    r"patches": "embeddings.patch_embeddings.projection",
    r"encoder\.positions": "embeddings.position_embeddings",
    r"encoder\.norm": "layernorm",
    r"encoder\.(before|after)_(\d+)": r"encoder.layer.\2.layernorm_\1",
    r"encoder\.attention_(\d+)\.out": r"encoder.layer.\1.attention.output.dense",
    r"encoder\.attention_(\d+)\.(query|key|value)": r"encoder.layer.\1.attention.attention.\2",
    r"encoder\.expand_(\d+)": r"encoder.layer.\1.intermediate.dense",
    r"encoder\.contract_(\d+)": r"encoder.layer.\1.output.dense",
}


def _resnet_name(name: str) -> str:
    return re.sub(r"^head", "fc", re.sub(r"_(\d)", r".\1", name))


def _vit_name(name: str) -> str:
    for ours, theirs in _VIT_LAYERS.items():
        if re.match(ours, name):
            return re.sub(ours, theirs, name, count=1)
    return name.replace("head", "classifier")


NAMINGS: dict[str, Callable[[str], str]] = {
    "resnet18": _resnet_name,
    "resnet50": _resnet_name,
    "vit": _vit_name,
}


def locate(source: str) -> Path:
    """The safetensors file of a local path or a Hugging Face repository."""
    path = Path(source)
    if path.is_absolute():
        file = path / "model.safetensors" if path.is_dir() else path
        if not file.is_file():
            raise InputError(f"model.pretrained: there is no file {file}. Correct the path.")
        return file
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, "model.safetensors"))
    except Exception as error:
        raise InputError(
            f"model.pretrained: cannot fetch model.safetensors of {source} from Hugging Face "
            f"({type(error).__name__}). Check the name, or give the path of a downloaded file."
        ) from error


def read(file: Path, model: str, shapes: Variables, *, head: bool = False) -> Variables:
    """The weights in `file`, arranged as the variables `shapes`; without the head unless asked."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        stored = {name.removeprefix("vit."): array for name, array in load_file(file).items()}
    except (SafetensorError, TypeError) as error:
        raise InputError(f"{file} is not a safetensors file ({error}). Replace it.") from None
    weights = {}
    for path, wanted in traverse_util.flatten_dict(shapes).items():
        if path[1] == "head" and not head:
            continue
        name = NAMINGS[model](".".join([*path[1:-1], _LEAVES.get(path[-1], path[-1])]))
        array = _converted(stored[name], path[-1], wanted.shape) if name in stored else None
        if array is None:
            raise InputError(
                f"{file} has no tensor {name} that fits {model}'s {wanted.shape}. "
                "Give weights of this architecture, and leave its size options unset."
            )
        weights[path] = array.astype(wanted.dtype)
    return dict(traverse_util.unflatten_dict(weights))


def _converted(array: NDArray[Any], leaf: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
    if leaf == "kernel":
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        if array.ndim == 4 and (array.shape[2], shape[2]) == (3, 1):
            array = array.sum(axis=2, keepdims=True)  # the same as feeding grey to each channel
    if leaf == "positions" and array.shape != shape and array.shape[-1] == shape[-1]:
        array = _resized_positions(array, shape[1] - 1)
    return array.reshape(shape) if array.size == math.prod(shape) else None


def _resized_positions(positions: NDArray[Any], patches: int) -> NDArray[Any]:
    old, new, width = math.isqrt(positions.shape[1] - 1), math.isqrt(patches), positions.shape[2]
    if new * new != patches:
        raise InputError("A pretrained ViT needs square images. Set data.size to one number.")
    grid = jax.image.resize(positions[0, 1:].reshape(old, old, width), (new, new, width), "cubic")
    return np.concatenate([positions[:, :1], np.asarray(grid).reshape(1, -1, width)], axis=1)
