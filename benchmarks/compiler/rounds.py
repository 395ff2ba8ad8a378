"""The rounds that are compiled: the papers' settings, on stand-ins for their data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.compiler import arithmetic as count

Sizes = list[list[int]]
"""[splits, clients]."""


class Round(NamedTuple):
    """A round, of a file in `experiments/` if it names one.

    Attributes:
      image, classes, source: the shape of the data, its classes, and how many images it has.
      sites: its clients' numbers of images, where no partition makes them.
      needed: the splits' sizes -> the operations that the method needs.
    """

    file: str | None
    settings: dict[str, Any]
    image: tuple[int, int, int]
    classes: int
    source: int
    needed: Callable[[Sizes], float]
    sites: list[int] | None = None
    has_masks: bool = False


def _peers(name: str, layers: count.Layers, most: int, **like: Any) -> dict[str, Round]:
    def scored(sizes: Sizes) -> float:
        return count.lightyear(layers, sizes[0], sizes[1], most)

    def guarded(sizes: Sizes) -> float:
        return scored(sizes) + count.guard(layers, sizes[1])

    settings = like.pop("settings", {})
    return {
        f"{title}, {name}": Round(
            settings=settings | {"method.name": method}, source=512, needed=needed, **like
        )
        for title, method, needed in [
            ("LIGHTYEAR", "lightyear", scored),
            ("The guard", "lightyear_guarded", guarded),
        ]
    }


def _ntk_dfl(solve: float, **options: str) -> Round:
    settings = {f"method.{key}": value for key, value in options.items()}
    needed = 300 * count.evolution(_POOL, solve)
    return Round("ntk_dfl/paper", settings, _GREY, 10, 60_000, lambda _: needed)


def _fedvg(sizes: Sizes) -> float:
    """A usual cohort of ten trains for five epochs. Each model's gradient is then validated."""
    return 10 * (5 * np.mean(sizes[0]) + sum(sizes[1])) * count.gradient(count.resnet18(11))


_GREY, _POOL = (28, 28, 1), 1200
_ADAPTIVE = count.products(_POOL, 135)  # the mean on a CPU, where each client takes its own steps
_CROWD = {"data.clients": 1_000_000, "data.split": [1, 0, 0], "model.hidden": 100}
_CROWD |= {"train.optimizer": "sgd", "train.lr": 0.1, "train.batch_size": 16}

ROUNDS = {
    **_peers(
        "CNN",
        count.cnn(62),
        1024,
        file="lightyear/paper_femnist",
        image=_GREY,
        classes=62,
        sites=[23_560, 22_778, 22_788, 24_145, 22_310, 22_032, 23_727, 22_363],
    ),
    **_peers(
        "DenseNet-121",
        count.densenet121(2),
        1024,
        file="lightyear/paper_camelyon17",
        image=(96, 96, 3),
        classes=2,
        sites=[59_436, 34_904, 85_054, 129_838, 146_722],
    ),
    **_peers(
        "U-Net",
        count.unet(2),
        32,
        file="lightyear/paper_xray",
        settings={"model.name": "unet"},
        image=(64, 64, 1),
        classes=2,
        sites=[141, 141, 141, 141, 140],
        has_masks=True,
    ),
    "NTK-DFL": _ntk_dfl(_ADAPTIVE),
    "NTK-DFL, squared, chebyshev": _ntk_dfl(
        count.products(_POOL, 300), loss="squared", solver="chebyshev"
    ),
    "NTK-DFL, squared, eigh": _ntk_dfl(9 * _POOL**3, loss="squared", solver="eigh"),
    "NTK-DFL, squared, expm": _ntk_dfl(
        count.products(_POOL, 800) + 15 * _POOL**3, loss="squared", solver="expm"
    ),
    "FedVG, ResNet-18": Round(
        "fedvg/organamnist",
        {"method.name": "fedvg", "method.mode": "training", "model.pretrained": None},
        (28, 28, 3),
        11,
        44_122,
        _fedvg,
    ),
    "FedAvg, a million clients": Round(
        None,
        _CROWD | {"method.name": "fedavg", "method.clients_per_round": 1000},
        _GREY,
        10,
        60_000,
        lambda _: 1000 * 32 * count.gradient(count.mlp()),
        sites=[32] * 1_000_000,
    ),
}
