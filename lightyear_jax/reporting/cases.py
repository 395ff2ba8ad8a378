"""Image, truth and prediction side by side, for each site's best, median and worst case."""

import textwrap

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lightyear_jax.data.dataset import Rows

_KINDS = ("best", "median", "worst")
_EXTRA, _MISSED, _IGNORED = (230, 159, 0), (0, 114, 178), (128, 128, 128)


def draw(cases: dict[str, Rows], classes: list[str], title: str) -> Figure:
    sites, height, width = len(cases["group"]), *cases["truth"].shape[2:]
    row = 0.55 + float(np.clip(0.95 * height / width, 0.3, 2))
    figure = Figure(figsize=(9.5, 0.9 + row * sites), layout="constrained")
    axes, palette = figure.subplots(sites, 3, squeeze=False), _palette(len(classes))
    for at, ax in np.ndenumerate(axes):
        truth, given = cases["truth"][at], cases["prediction"][at]
        shown = palette[given]
        if len(classes) == 2:
            shown[(given == 1) & (truth == 0)], shown[(given == 0) & (truth == 1)] = _EXTRA, _MISSED
        gap = np.full((height, 1 + width // 32, 3), 255, np.uint8)
        ax.imshow(
            np.hstack([cases["image"][at], gap, palette[truth], gap, shown]), interpolation="none"
        )
        source = textwrap.fill(str(cases["source"][at]), 48, max_lines=2, placeholder="…")
        ax.set_title(f"{_KINDS[at[1]]}, Dice {100 * cases['dice'][at]:.0f}%\n{source}", size=7)
        words = ["image", "truth", "prediction"] if at[0] == sites - 1 else []
        ax.set_xticks((0.5 + np.arange(len(words))) * (width + gap.shape[1]), words)
        ax.set(yticks=[], ylabel="" if at[1] else textwrap.fill(str(cases["group"][at[0]]), 18))
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
    key = dict(list(zip(classes, palette, strict=False))[:20])
    if len(classes) == 2:
        key |= {"predicted, but not true": np.array(_EXTRA), "true, but missed": np.array(_MISSED)}
    patches = [Patch(facecolor=colour / 255, edgecolor="k", lw=0.4) for colour in key.values()]
    figure.legend(patches, list(key), loc="outside lower center", ncols=min(len(key), 7))
    cut = f": the {sites} weakest of {cases['groups']}" if sites < cases["groups"] else ""
    figure.suptitle(title.replace("\n", ", ") + cut)
    return figure


def _palette(classes: int) -> Rows:
    """[256, 3]: black for the background, and grey for what is ignored."""
    palette = np.full((256, 3), _IGNORED, np.uint8)
    order = np.arange(classes - 1)
    others = mpl.colormaps["tab20"]((2 * order + order // 10) % 20, bytes=True)[:, :3]
    palette[0], palette[1:classes] = 0, 255 if classes == 2 else others
    return palette
