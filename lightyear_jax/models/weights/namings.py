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
}


def _resnet(name: str, stored: Collection[str]) -> str:
    return re.sub(r"^head", "fc", re.sub(r"_(\d)", r".\1", name))


def _vit(name: str, stored: Collection[str]) -> str:
    for ours, theirs in _VIT_LAYERS.items():
        if re.match(ours, name):
            return re.sub(ours, theirs, name, count=1)
    return name.replace("head", "classifier")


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
