"""Which of our models a published file is for, and with which options."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightyear_jax.core.errors import refuse_new
from lightyear_jax.host import files
from lightyear_jax.models.weights import tensors

EXAMPLES = {
    "resnet18": ["timm/resnet18.tv_in1k", "timm/resnet18.a1_in1k"],
    "resnet50": ["timm/resnet50.a1_in1k", "microsoft/resnet-50"],
    "densenet121": ["timm/densenet121.ra_in1k"],
    "efficientnet_b0": ["timm/efficientnet_b0.ra_in1k"],
    "vit": [
        "google/vit-base-patch16-224",
        "facebook/dinov2-small",
        "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    ],
}
KNOWN = "These load, and others of their architectures: {}.".format(
    "; ".join(f"{', '.join(examples)} ({name})" for name, examples in EXAMPLES.items())
)
SETTINGS_FILES = ("config.json", "preprocessor_config.json")

_PATCHES = r"patch_embed\.proj\.weight|embeddings\.patch_embeddings\.projection\.weight"
_MARKS = {
    "vit": r"blocks\.0\.attn\.qkv\.weight|encoder\.layer\.0\.attention\.attention\.key\.weight",
    "resnet50": r"layer1\.0\.conv3\.weight|encoder\.stages\.0\.layers\.0\.layer\.2\..*",
    "resnet18": r"layer1\.0\.conv1\.weight|encoder\.stages\.0\.layers\.0\.layer\.0\.conv.*",
    "densenet121": r"features\.denseblock1\..*",
    "efficientnet_b0": r"blocks\.0\.0\.conv_dw\.weight",
}
_PLAIN = re.compile(  # not tf_…, which pads otherwise, nor a ViT of CLIP's
    r"(resnet|densenet|efficientnet_b)\d+|(vit|deit)_(tiny|small|base|large)_patch\d+_(\d+|dinov2)"
)
_TIMM_HEAD_WIDTH = 64


def model_of(file: Path) -> str | None:
    """The name of the model whose tensors it has, if we have one."""
    names = tensors.shapes(file)
    if not any(re.fullmatch(_PATCHES, name) for name in names):
        names = {name: shape for name, shape in names.items() if "attention" not in name}
    fits = (model for model, mark in _MARKS.items() if any(re.fullmatch(mark, n) for n in names))
    return next(fits, None)


def vit_options(file: Path) -> dict[str, Any]:
    """As its tensors and the settings beside it have them."""
    shapes, stated = tensors.shapes(file), settings(file.parent)
    [(width, *_, patch)] = [shape for name, shape in shapes.items() if re.fullmatch(_PATCHES, name)]
    blocks = {found[2] for n in shapes if (found := re.match(r"(blocks|encoder\.layer)\.(\d+)", n))}
    is_timms, is_scaled = "pos_embed" in shapes, any(re.search("gamma|lambda1", n) for n in shapes)
    options = {
        "width": width,
        "patch": patch,
        "depth": len(blocks),
        "heads": max(1, width // _TIMM_HEAD_WIDTH)
        if is_timms
        else stated.get("num_attention_heads"),
        "epsilon": stated.get("layer_norm_eps", 1e-6) if is_timms or is_scaled else None,
        "layer_scale": 1.0 if is_scaled else None,
    }
    return {key: value for key, value in options.items() if value is not None}


def check_settings(folder: Path, model: str, options: Mapping[str, Any]) -> None:
    """Refuse weights whose tensors may fit, but which their publisher computes with otherwise."""
    stated = settings(folder)
    ours: dict[str, tuple[Any, ...]] = {}
    if model == "vit":
        ours = {"model_type": ("vit", "dinov2"), "hidden_act": ("gelu",), "global_pool": ("token",)}
    elif stated.get("model_type") == "resnet":
        ours = dict.fromkeys(["downsample_in_first_stage", "downsample_in_bottleneck"], (False,))
        ours["hidden_act"] = ("relu",)
    for key, values in ours.items():
        if stated.get(key, values[0]) not in values:
            refuse_new(
                f"The weights have {key} = {stated[key]}, and {model} has {values[0]}. {KNOWN}"
            )
    if (name := stated.get("architecture")) and not _PLAIN.fullmatch(str(name)):
        refuse_new(
            f"The weights are of the architecture {name}, which is not the plain {model}. {KNOWN}"
        )
    if model == "vit":
        usual = options["width"] // _TIMM_HEAD_WIDTH if name else options["heads"]
        if (heads := stated.get("num_attention_heads", usual)) != options["heads"]:
            refuse_new(
                f"The weights have num_attention_heads = {heads}, and vit has {options['heads']}. "
                "Unset model.heads."
            )


def settings(folder: Path) -> dict[str, Any]:
    stated: dict[str, Any] = {}
    for file in filter(Path.is_file, (folder / name for name in SETTINGS_FILES)):
        stated |= found if isinstance(found := files.read_json(file), dict) else {}
    return stated
