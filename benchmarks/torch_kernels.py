"""A model's traced NTK by `torch.func`."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks import torch_models
from benchmarks.harness import Figures, steady
from benchmarks.torch_steps import as_torch_keeps_it


def kernel(function: str, inputs: str, file: str) -> Figures:
    """Jacobians are contracted for one class at a time, as all classes' would not fit in RAM."""
    saved = {name: torch.from_numpy(array) for name, array in np.load(inputs).items()}
    x = saved.pop("x").permute(0, 3, 1, 2)
    saved = {name: as_torch_keeps_it(name.split("/"), one) for name, one in saved.items()}
    params = {name: one for name, one in saved.items() if name.startswith("params")}

    def logits(params: dict[str, Tensor], image: Tensor) -> Tensor:
        layers = torch_models.Layers(torch_models.nested(saved | params), train=False)
        return getattr(torch_models, function)(layers, image[None])[0]

    def of_class(label: int) -> Tensor:
        gradient = torch.func.grad(lambda params, image: logits(params, image)[label])
        rows = [one.flatten(1) for one in torch.vmap(partial(gradient, params))(x).values()]
        return sum(one @ one.T for one in rows)

    def compute() -> None:
        np.save(file, sum(map(of_class, range(classes))) / classes)

    classes = len(logits(params, x[0]))
    return {"steady": steady(compute)}
