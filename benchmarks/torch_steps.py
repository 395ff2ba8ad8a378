"""PyTorch's side of the benchmarks of models: SGD steps, and evaluation in inference mode."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import torch_models
from benchmarks.harness import Figures
from benchmarks.torch_peer import Each, uses_of_cores


class Twin:
    """One client's copy of the weights that our side saved, in PyTorch's layouts."""

    def __init__(self, function: str, saved: dict[str, Tensor]) -> None:
        self.function: Callable[..., Tensor] = getattr(torch_models, function)
        own = {
            name: as_torch_keeps_it(name.split("/"), tensor).clone()
            for name, tensor in saved.items()
            if "/" in name
        }
        self.weights = torch_models.nested(own)
        self.trained = [w.requires_grad_() for name, w in own.items() if name.startswith("params")]

    def __call__(self, x: Tensor, train: bool) -> Tensor:
        return self.function(torch_models.Layers(self.weights, train), x.permute(0, 3, 1, 2))

    def fit(self, x: Tensor, y: Tensor, batch: int, lr: float) -> None:
        for images, labels in zip(x.split(batch), y.split(batch), strict=True):
            loss = functional.cross_entropy(self(images, True).flatten(0, -2), labels.flatten())
            slopes = torch.autograd.grad(loss, self.trained)
            with torch.no_grad():
                torch._foreach_add_(self.trained, slopes, alpha=-lr)

    @torch.inference_mode()
    def logits(self, x: Tensor, batch: int) -> Tensor:
        return torch.cat([self(images, False) for images in x.split(batch)])


def as_torch_keeps_it(path: list[str], tensor: Tensor) -> Tensor:
    if path[-1] == "bias":
        return tensor.flatten()
    if path[-1] != "kernel":
        return tensor
    if tensor.ndim == 4:
        return tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return (tensor.flatten(0, 1) if path[-2] == "out" else tensor.flatten(1)).T.contiguous()


def model(function: str, file: str, clients: int, batch: int, lr: float) -> Figures:
    """All clients train, and evaluate at the training batch size or at four times that."""
    saved = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
    twins = [Twin(function, saved) for _ in range(clients)]
    ours = saved["logits"]
    difference = (twins[0].logits(saved["x"][: len(ours)], batch) - ours).norm() / ours.norm()

    def train(each: Each) -> None:
        list(each(lambda twin: twin.fit(saved["x"], saved["y"], batch, lr), twins))

    def evaluate(size: int, each: Each) -> None:
        list(each(lambda twin: twin.logits(saved["held_out"], size).argmax(-1), twins))

    evaluations = {
        f"{way}, batches of {size}": trial
        for size in (batch, 4 * batch)
        for way, trial in uses_of_cores(partial(evaluate, size)).items()
    }
    trials = {"training": uses_of_cores(train), "evaluation": evaluations}
    return {"difference": float(difference), "trials": trials}
