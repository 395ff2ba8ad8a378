"""Replaces an .npy of images with their logits under timm's or transformers' own model.

If the file of weights does not exist, random ones are saved there.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file


def randomised(model, images):
    """With BatchNorm layers that all differ, and whose statistics keep the signal alive."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1.5)
            layer.bias.data.normal_(0, 0.3)
            layer.momentum = 1
    model.train()(images)
    return model.state_dict()


def logits(name, file, images):
    if name == "vit":
        config = transformers.ViTConfig(num_labels=1000)
        classifier = transformers.ViTForImageClassification
        model = classifier.from_pretrained(None, config=config, state_dict=load_file(file))
        return model.eval()(images).logits
    model = timm.create_model(name)
    if not Path(file).exists():
        save_file(randomised(model, images), file)
    model.load_state_dict(load_file(file))
    return model.eval()(images)


if __name__ == "__main__":
    name, file, exchange = sys.argv[1:]
    torch.manual_seed(0)
    with torch.no_grad():
        images = torch.from_numpy(np.load(exchange)).permute(0, 3, 1, 2)
        np.save(exchange, logits(name, file, images).numpy())
