"""What timm and transformers call the layers of our models."""

import re
from collections.abc import Callable, Collection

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
    r"head": "classifier",
}
_DINOV2_LAYERS = {
    r"encoder\.before_(\d+)": r"encoder.layer.\1.norm1",
    r"encoder\.after_(\d+)": r"encoder.layer.\1.norm2",
    r"encoder\.expand_(\d+)": r"encoder.layer.\1.mlp.fc1",
    r"encoder\.contract_(\d+)": r"encoder.layer.\1.mlp.fc2",
    r"encoder\.scale([12])_(\d+)": r"encoder.layer.\2.layer_scale\1.lambda1",
}
_TIMM_VIT_LAYERS = {
    r"token": "cls_token",
    r"patches": "patch_embed.proj",
    r"encoder\.positions": "pos_embed",
    r"encoder\.norm": "norm",
    r"encoder\.before_(\d+)": r"blocks.\1.norm1",
    r"encoder\.after_(\d+)": r"blocks.\1.norm2",
    r"encoder\.attention_(\d+)\.out": r"blocks.\1.attn.proj",
    r"encoder\.attention_(\d+)": r"blocks.\1.attn",
    r"encoder\.expand_(\d+)": r"blocks.\1.mlp.fc1",
    r"encoder\.contract_(\d+)": r"blocks.\1.mlp.fc2",
    r"encoder\.scale([12])_(\d+)": r"blocks.\2.ls\1.gamma",
}
_RESNET_LAYERS = {
    r"head": "classifier.1",
    r"conv1": "embedder.embedder.convolution",
    r"bn1": "embedder.embedder.normalization",
    r"(.*)\.downsample_0": r"\1.shortcut.convolution",
    r"(.*)\.downsample_1": r"\1.shortcut.normalization",
    r"(.*)\.conv(\d)": r"\1.layer#\2.convolution",
    r"(.*)\.bn(\d)": r"\1.layer#\2.normalization",
}


def _renamed(name: str, *tables: dict[str, str]) -> str:
    """By the first pattern that fits its start."""
    for ours, theirs in (pair for table in tables for pair in table.items()):
        if re.match(ours, name):
            return re.sub(ours, theirs, name, count=1)
    return name


def _resnet(name: str, stored: Collection[str]) -> str:
    if "embedder.embedder.convolution.weight" not in stored:  # timm's
        return re.sub(r"^head", "fc", re.sub(r"_(\d)", r".\1", name))
    name = re.sub(r"layer(\d+)_", r"encoder.stages#\1.layers.", _renamed(name, _RESNET_LAYERS))
    return re.sub(r"#(\d+)", lambda ours: f".{int(ours[1]) - 1}", name)  # ours count from 1


def _vit(name: str, stored: Collection[str]) -> str:
    if "pos_embed" in stored:
        return _renamed(name, _TIMM_VIT_LAYERS)
    return _renamed(
        name, _DINOV2_LAYERS if "encoder.layer.0.norm1.weight" in stored else {}, _VIT_LAYERS
    )


def _densenet(name: str, stored: Collection[str]) -> str:
    """Ours are numbered in the order in which they run."""

    def order(layer: str) -> tuple[int, ...]:
        stage, *within = map(int, re.findall(r"\d+", layer))
        return stage, "transition" in layer, *within

    def among(word: str) -> list[str]:
        return sorted(_layers(rf"features\.(.*\.)?{word}\d?(?=\.weight)", stored), key=order)

    lists = {"Conv": among("conv"), "BatchNorm": among("norm")}
    return _numbered(name, lists).replace("head", "classifier")


def _efficientnet(name: str, stored: Collection[str]) -> str:
    if not name.startswith("InvertedBottleneck"):
        lists = {"Conv": ["conv_stem", "conv_head"], "BatchNorm": ["bn1", "bn2"]}
        return _numbered(re.sub("^head", "classifier", name), lists)
    blocks = sorted(
        _layers(r"blocks\.\d+\.\d+", stored), key=lambda b: [*map(int, b.split(".")[1:])]
    )
    ours, _, layer = name.partition(".")
    block = _numbered(ours, {"InvertedBottleneck": blocks})
    expands = f"{block}.conv_pwl.weight" in stored
    lists = {
        "Conv": ["conv_pw", "conv_dw", "conv_pwl"] if expands else ["conv_dw", "conv_pw"],
        "BatchNorm": ["bn1", "bn2", "bn3"],
        "Dense": ["se.conv_reduce", "se.conv_expand"],
    }
    return f"{block}.{_numbered(layer, lists)}"


def _layers(pattern: str, stored: Collection[str]) -> set[str]:
    return {match[0] for name in stored if (match := re.match(pattern, name))}


def _numbered(name: str, lists: dict[str, list[str]]) -> str:
    """`Conv_2.weight` with the third name of `lists["Conv"]`, if there is one."""
    match = re.fullmatch(r"(\w+)_(\d+)(.*)", name)
    if match and int(match[2]) < len(lists[match[1]]):
        return lists[match[1]][int(match[2])] + match[3]
    return name


NAMINGS: dict[str, Callable[[str, Collection[str]], str]] = {
    "resnet18": _resnet,
    "resnet50": _resnet,
    "densenet121": _densenet,
    "efficientnet_b0": _efficientnet,
    "vit": _vit,
}
"""For each model, from the dotted name of one of its tensors to that among a file's names."""
