"""The classes that each client holds, for each partition of a sweep."""

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightyear_jax.data.dataset import Rows
from lightyear_jax.reporting.panels import MOST_CLIENTS, pages, seed_of, title_of
from lightyear_jax.reporting.results import Group


def draw(groups: list[Group]) -> list[Figure]:
    mixes: dict[str, tuple[list[str], Rows, list[str]]] = {}
    for group in groups:
        about = group.done[0].description if group.done else None
        if about and about.get("class_mix"):
            title = title_of(group, [key for key in group.labels if key.startswith("data")])
            title = f"{title}\n{seed_of(group.done[0])}".strip()
            mixes.setdefault(
                title, (about["classes"], np.array(about["class_mix"]), group.done[0].sites)
            )
    shared = len({tuple(classes) for classes, *_ in mixes.values()}) == 1
    laid_out = pages(list(mixes.items()), shared="y")
    for figure, panels in laid_out:
        for ax, (title, (classes, counts, sites)) in panels:
            counts = counts[:MOST_CLIENTS]
            palette = mpl.colormaps["tab10" if len(classes) <= 10 else "tab20"]
            ends, edges = counts.cumsum(1), np.arange(len(counts) + 1) - 0.5
            areas = [
                ax.stairs(ends[:, label], edges, fill=True, color=palette(label % 20))
                for label in reversed(range(counts.shape[1]))
            ]
            ax.set(title=title, xlabel="client", ylabel="samples")
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
            if 0 < len(sites) <= 12:
                ax.set_xticks(range(len(sites)), sites, rotation=30, ha="right")
            if len(classes) <= 20 and not shared:
                ax.legend(areas, classes[: len(areas)][::-1], title="class", fontsize=6)
        if len(classes) <= 20 and shared:
            names = classes[: len(areas)][::-1]
            figure.legend(areas, names, title="class", loc="outside right upper")
    return [figure for figure, _ in laid_out]
