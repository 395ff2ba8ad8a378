"""Choosing a few sizes of kernel for neighbourhoods of many sizes."""

import numpy as np

from lightyear_jax.data.dataset import Rows

MOST_SIDES = 6  # each is compiled
LEAST_SIDE = 128  # a smaller kernel costs less to pad than to compile
WASTE = 1.2


def shorter_sides(needs: Rows, longest: int) -> tuple[int, ...]:
    """Sides below `longest`, for kernels over `needs` samples, each padded to the next side up.

    A kernel costs about its side squared. The side that saves most is added, for as long as the
    padded kernels cost over `WASTE` times the real ones.
    """
    sizes = np.clip(-(-needs // 8) * 8, LEAST_SIDE, longest)
    sizes, counts = np.unique(sizes, return_counts=True)

    def cost(sides: list[int]) -> float:
        ladder = np.sort([*sides, longest]).astype(float)
        return float(counts @ ladder[np.searchsorted(ladder, sizes)] ** 2)

    chosen: list[int] = []
    least = cost(sizes.tolist())
    while cost(chosen) > WASTE * least and len(chosen) + 1 < MOST_SIDES:
        chosen.append(min(sizes.tolist(), key=lambda side: cost([*chosen, side])))
    return tuple(sorted(chosen))
