"""Replaces an .npy of images with their logits under timm's or transformers' own model."""

import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from safetensors.torch import load_file

# timm imports torchvision, whose operators it never uses. They do not load beside a CPU-only torch.
sys.modules["torchvision._meta_registrations"] = ModuleType("unused")


def timm_model(name, **options):
    import timm

    return timm.create_model(name, **options)


def logits(repository, file, images):
    """For a model with no classifier, its class token."""
    import transformers

    if repository.startswith("timm/"):
        model = timm_model(repository.removeprefix("timm/"))
        model.load_state_dict(load_file(file))
        return model.eval()(images)
    if "dinov2" in repository:
        return (
            transformers.AutoModel.from_pretrained(Path(file).parent).eval()(images).pooler_output
        )
    classifier = transformers.AutoModelForImageClassification.from_pretrained(Path(file).parent)
    return classifier.eval()(images).logits


if __name__ == "__main__":
    repository, file, exchange = sys.argv[1:]
    with torch.no_grad():
        images = torch.from_numpy(np.load(exchange)).permute(0, 3, 1, 2)
        np.save(exchange, logits(repository, file, images).numpy())
