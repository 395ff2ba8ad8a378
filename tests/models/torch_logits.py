"""Replaces an .npy of images with their logits under Hugging Face's PyTorch models."""

import re
import sys

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

# From timm's names to those of transformers' ResNet, which is the same network.
RENAMES = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^fc": "classifier.1",
    r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}
BASIC = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}


def renamed(name):
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def model_of(name, weights):
    if name == "vit":
        config = transformers.ViTConfig(num_labels=1000)
        classifier = transformers.ViTForImageClassification
        return classifier.from_pretrained(None, config=config, state_dict=weights)
    config = transformers.ResNetConfig(num_labels=1000, **BASIC if name == "resnet18" else {})
    model = transformers.ResNetForImageClassification(config)
    model.load_state_dict({renamed(key): tensor for key, tensor in weights.items()})
    return model


if __name__ == "__main__":
    name, weights, exchange = sys.argv[1:]
    images = torch.from_numpy(np.load(exchange)).permute(0, 3, 1, 2)
    np.save(exchange, model_of(name, load_file(weights)).eval()(images).logits.detach().numpy())
