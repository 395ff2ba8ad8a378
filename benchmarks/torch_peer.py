"""The same rounds as tight PyTorch loops, with no simulator around them.

Images are standardised in advance, each model is a row of one matrix, Adam is fused, convolutions
are channels-last, and LIGHTYEAR scores by the features' shortcut.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import CORES, Figures, Trial, seconds, trial

Each = Callable[[Callable[[int], Any], Iterable[int]], Iterable[Any]]


def features(weights: list[Tensor], x: Tensor) -> Tensor:
    for bias, kernel in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        if kernel.ndim == 4:
            x = functional.conv2d(
                x.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), bias, padding=2
            )
            x = functional.max_pool2d(x, 2).relu().permute(0, 2, 3, 1)
        else:
            x = torch.addmm(bias, x.flatten(1), kernel).relu_()
    return x


def logits(weights: list[Tensor], x: Tensor, dropout: float = 0) -> Tensor:
    hidden = features(weights, x)
    hidden = functional.dropout(hidden, dropout) if dropout else hidden
    return torch.addmm(weights[-2], hidden, weights[-1])


def gradient(weights: list[Tensor], x: Tensor, y: Tensor, dropout: float = 0) -> tuple[Tensor, ...]:
    return torch.autograd.grad(functional.cross_entropy(logits(weights, x, dropout), y), weights)


class Problem:
    """The arrays that our side saved, as attributes."""

    def __init__(self, file: str, shapes: list[list[int]]) -> None:
        vars(self).update({name: torch.from_numpy(a) for name, a in np.load(file).items()})
        self.shapes = shapes

    def tensors(self, row: Tensor) -> list[Tensor]:
        # `data` keeps autograd from taking another thread's update for a change of this row.
        parts = row.data.split([math.prod(shape) for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def leaves(self, row: Tensor) -> list[Tensor]:
        return [tensor.detach().requires_grad_() for tensor in self.tensors(row)]

    def difference(self, result: Tensor) -> float:
        """From our result, as a share of the update's norm."""
        return float((result - self.ours).norm() / (self.ours - self.start).norm())

    def batches(self, client: int, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for order in self.orders[client, :, : self.train_size[client]]:
            x, y = self.train_x[client][order], self.train_y[client][order]
            yield from zip(x.split(size), y.split(size), strict=True)

    def sgd(self, row: Tensor, client: int, train: dict[str, Any]) -> None:
        weights, storage = self.leaves(row), self.tensors(row)
        for x, y in self.batches(client, train["batch_size"]):
            torch._foreach_add_(storage, gradient(weights, x, y), alpha=-train["lr"])


def lightyear(p: Problem, settings: dict[str, Any], each: Each, models: Tensor) -> Tensor:
    def train(client: int) -> None:
        weights, options = p.leaves(models[client]), settings["train"]
        adam = torch.optim.Adam(
            weights, options["lr"], weight_decay=options["weight_decay"], fused=True
        )
        for x, y in p.batches(client, options["batch_size"]):
            slopes = gradient(weights, x, y, settings["model"]["dropout"])
            for weight, slope in zip(weights, slopes, strict=True):
                weight.grad = slope.contiguous()
            adam.step()

    def agreements(client: int) -> Tensor:
        x = p.validation_x[client, : p.validation_size[client]]
        phi = torch.stack([features(p.tensors(model), x) for model in models])
        phi -= phi.mean(1, keepdim=True)
        kernels = functional.normalize((phi @ phi.mT).flatten(1))
        return kernels @ kernels[client]

    list(each(train, range(len(models))))
    accepted = (torch.stack(list(each(agreements, range(len(models))))) >= 0.6).float()
    return accepted / accepted.sum(1, keepdim=True) @ models


def dfedavg(p: Problem, settings: dict[str, Any], each: Each, models: Tensor) -> Tensor:
    list(each(lambda client: p.sgd(models[client], client, settings["train"]), range(len(models))))
    groups = torch.column_stack([torch.arange(len(models)), p.neighbours])
    return functional.embedding_bag(groups, models, mode="mean")


def fedvg(p: Problem, settings: dict[str, Any], each: Each, models: Tensor) -> Tensor:
    def train_and_score(client: int) -> Tensor:
        p.sgd(models[client], client, settings["train"])
        slopes = gradient(p.leaves(models[client]), p.validation_x, p.validation_y)
        return 1 / (torch.stack(torch._foreach_norm(slopes, 1)).mean() + 1e-8)

    scores = torch.stack(list(each(train_and_score, p.cohort.tolist())))
    return scores / scores.sum() @ models[p.cohort]


def uses_of_cores(work: Callable[..., Any], fresh: Callable[[], tuple] = tuple) -> dict[str, Trial]:
    """Trials of `work(each, *fresh())`, with the cores given to its clients or to its kernels."""

    def way(workers: int, threads: int) -> Trial:
        pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=[threads])

        def prepared() -> tuple[Any, ...]:
            torch.set_num_threads(threads)
            return pool.map if workers > 1 else map, *fresh()

        return trial(work, prepared)

    return {f"{n} × {threads} threads": way(n, threads) for n, threads in [(CORES, 1), (1, CORES)]}


def first_round(settings: dict[str, Any], file: str, shapes: list[list[int]]) -> Figures:
    """Dropout is off for the comparison of results."""
    problem = Problem(file, shapes)
    run = partial(globals()[settings["method"]["name"]], problem)
    result = run(settings | {"model": {"dropout": 0}}, map, problem.start.clone())
    ways = uses_of_cores(partial(run, settings), lambda: (problem.start.clone(),))
    return {"difference": problem.difference(result), "trials": {"round": ways}}


def explicit_update(file: str, shapes: list[list[int]]) -> Figures:
    """The NTK-DFL update from the stored Jacobian, with 800 Euler steps."""
    p = Problem(file, shapes)
    weights, count = p.tensors(p.start), len(p.x)

    def kernel_of_jacobian() -> tuple[list[Tensor], Tensor]:
        of_sample = torch.func.jacrev(lambda weights, x: logits(weights, x[None])[0])
        blocks = [b.flatten(2) for b in torch.vmap(of_sample, (None, 0))(weights, p.x)]
        return blocks, sum(b.flatten(1) @ b.flatten(1).T for b in blocks) / 10

    def evolve(blocks: list[Tensor], kernel: Tensor) -> Tensor:
        f, targets = logits(weights, p.x).T.contiguous(), functional.one_hot(p.y).T
        total, sums = torch.zeros_like(f), []
        for step in range(1, 801):
            residual = 0.01 / count * (f.softmax(0) - targets)
            total += residual
            f -= residual @ kernel
            sums += [total.T.flatten()] if step % 100 == 0 else []
        candidates = p.start - torch.cat([torch.stack(sums) @ b.flatten(0, 1) for b in blocks], 1)
        return min(
            candidates, key=lambda w: functional.cross_entropy(logits(p.tensors(w), p.x), p.y)
        )

    kernel_seconds, parts = seconds(kernel_of_jacobian)
    rest, result = seconds(evolve, *parts)
    return {
        "steady": kernel_seconds + rest,
        "kernel": kernel_seconds,
        "difference": p.difference(result),
    }
