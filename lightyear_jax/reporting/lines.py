"""The figures in which each row of the table is a line, and each column a panel."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lightyear_jax.core.errors import human_bytes, human_time
from lightyear_jax.reporting import tables
from lightyear_jax.reporting.panels import pages, seed_of, title_of
from lightyear_jax.reporting.results import Group, are_fractions
from lightyear_jax.reporting.tables import Layout

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#000000", "#56b4e9"]
_AXES = {
    "round": "round",
    "bytes_total": "bytes sent in all",
    "simulated_seconds": "simulated time",
}
_TIMES = (1e-3, 1e-2, 0.1, 1, 10, 60, 600, 3600, 36_000, 864_000, 8_640_000)
_DASHES = ["-", "--"]
_GREY = {"color": "0.75", "linewidth": 0.5, "zorder": 1}


@dataclass(frozen=True)
class Lines:
    """A line passes through the groups that differ only in the keys `without`."""

    groups: list[Group]
    layout: Layout
    metric: str
    best: bool
    label: str
    without: Sequence[str] = ()

    def along(self, cost: str) -> list[Figure]:
        """Against the rounds, the bytes or the time."""
        figures = self._pages(lambda ax, groups: self.curves(ax, groups, cost))
        if cost == "round":
            return figures
        ax = figures[0].axes[0]  # the others share its ticks
        low, high = ax.get_xlim()
        if cost == "bytes_total":
            ax.set_xlim(math.floor(low), math.ceil(high))
            ax.xaxis.set_major_formatter(lambda power, _: human_bytes(10**power))
        else:
            ax.xaxis.set_major_formatter(lambda power, _: human_time(10**power))
            if len(ticks := [tick for tick in np.log10(_TIMES) if low <= tick <= high]) > 1:
                ax.set_xticks(ticks[:: -(-len(ticks) // 4)])
        return figures

    def curves(self, ax: Axes, groups: list[Group], cost: str) -> None:
        for group in groups:
            style = self._styles[self._series(group)]
            if not group.runs[0].entry["rounds"] and (start := self._values(group)):
                ax.axhline(self._scale * statistics.fmean(start), c=style["color"], ls=":")
                continue
            points = [
                (
                    float(np.mean([line[cost] for line in lines])),
                    [line[self.metric] for line in lines],
                )
                for lines in zip(*(run.lines for run in group.done), strict=True)
                if all(line.get(self.metric) is not None and line.get(cost) for line in lines)
            ]
            if cost != "round":
                points = [(math.log10(place), seeds) for place, seeds in points]
            self._band(ax, points, style)
        ax.set_xlabel(_AXES[cost])
        ax.xaxis.set_major_locator(MaxNLocator(5 if cost == "round" else 4, integer=True))

    def by_attackers(self) -> list[Figure]:
        def count(group: Group) -> int:
            chosen = group.labels["attack.clients"]
            return len(chosen) if isinstance(chosen, list) else int(chosen)

        def draw(ax: Axes, groups: list[Group]) -> None:
            self._against(ax, groups, count)
            ax.set(xlabel="attackers", xticks=sorted(set(map(count, self.groups))))

        return self._pages(draw)

    def by_epsilon(self) -> list[Figure]:
        """A cell that states no ε stands to the right, at ∞."""
        losses = {group: group.epsilon for group in self.groups if group.done}
        stated = sorted({float(f"{loss:.2g}") for loss in losses.values() if loss}) or [1]
        beyond = 3 * stated[-1]
        ticks = {loss: f"{loss:g}" for loss in stated[:: -(-len(stated) // 6)]}
        ticks |= {beyond: "∞"} if None in losses.values() else {}

        def draw(ax: Axes, groups: list[Group]) -> None:
            groups = [group for group in groups if group.done and losses[group] != 0]
            self._against(ax, groups, lambda group: losses[group] or beyond)
            ax.set(xlabel="ε", xscale="log")
            ax.set_xticks(list(ticks), list(ticks.values()))
            ax.xaxis.minorticks_off()

        return self._pages(draw)

    def add_legend(self, figure: Any, place: str = "upper") -> None:
        styles = {name: style for name, style in self._styles.items() if style is not _GREY}
        if others := len(self._styles) - len(styles):
            styles[f"the other {others:,}"] = _GREY
        seeds = {seed_of(run) for group in self.groups for run in group.done}
        title = seeds.pop() if len(seeds) == 1 else "mean ± deviation\nover seeds"
        handles = [Line2D([], [], **style) for style in styles.values()]
        figure.legend(handles, list(styles), title=title, loc=f"outside right {place}")

    @property
    def explanation(self) -> str:
        """The end of a caption."""
        text = f"A line is the mean over {tables.coverage(self.groups, self.metric, self.best)}"
        has_bands = any(len(group.done) > 1 for group in self.groups)
        text += ", and its band one standard deviation over the seeds." if has_bands else "."
        if _GREY in self._styles.values():
            text += f" The {len(COLOURS)} rows with the best mean are in colour."
        if not all(group.runs[0].entry["rounds"] for group in self.groups):
            text += " A level, dotted line is a model before any training."
        return text + " All panels have the same axes." * (len(self._panels) > 1 and self._is_alike)

    @cached_property
    def _scale(self) -> int:
        return 100 if are_fractions(self.groups, self.metric) else 1

    @cached_property
    def _is_alike(self) -> bool:
        return len({run.measure(self.metric) for group in self.groups for run in group.done}) < 2

    @cached_property
    def _panels(self) -> dict[str, list[Group]]:
        found, keys = defaultdict(list), [k for k in self.layout.columns if k not in self.without]
        for group in self.groups:
            found[title_of(group, keys)].append(group)
        return found

    @cached_property
    def _styles(self) -> dict[str, dict[str, Any]]:
        """Of more lines than a reader can tell apart, all but the best are grey."""
        merits: dict[str, list[float]] = defaultdict(list)
        for group in self.groups:
            merits[self._series(group)] += [
                group.sign(self.metric) * v for v in self._values(group)
            ]
        names, kinds = list(merits), len(COLOURS)
        if len(names) > kinds * len(_DASHES):
            names.sort(key=lambda name: -statistics.fmean(merits[name] or [-math.inf]))
            del names[kinds:]
        return {
            name: {"color": COLOURS[index % kinds], "linestyle": _DASHES[index // kinds]}
            for index, name in enumerate(names)
        } | {name: _GREY for name in merits if name not in names}

    def _values(self, group: Group) -> list[float]:
        return tables.values(group, self.metric, self.best)

    def _series(self, group: Group) -> str:
        return ", ".join(group.names[key] for key in self.layout.rows if key not in self.without)

    def _pages(self, draw: Callable[[Axes, list[Group]], None]) -> list[Figure]:
        laid_out = pages(list(self._panels.items()), shared="xy" if self._is_alike else "x")
        for figure, page in laid_out:
            for ax, (title, groups) in page:
                draw(ax, groups)
                ax.set_title(title)
            self.add_legend(figure)
        return [figure for figure, _ in laid_out]

    def _against(self, ax: Axes, groups: list[Group], x: Callable[[Group], float]) -> None:
        series = defaultdict(list)
        for group in groups:
            series[self._series(group)].append((x(group), self._values(group)))
        for name, points in series.items():
            self._band(ax, sorted(points), self._styles[name])

    def _band(
        self, ax: Axes, points: list[tuple[float, list[float]]], style: dict[str, Any]
    ) -> None:
        """The mean over seeds, in a band of one standard deviation."""
        scale = self._scale
        x = [place for place, _ in points]
        mean = scale * np.array([np.mean(seeds) if seeds else np.nan for _, seeds in points])
        deviation = scale * np.array([tables.spread(seeds) or 0 for _, seeds in points])
        ax.plot(x, mean, marker="o" if len(x) < (2 if style is _GREY else 10) else None, **style)
        if style is not _GREY:
            band = np.array([mean - deviation, mean + deviation])
            band = band.clip(0, 100) if scale > 1 else band
            ax.fill_between(x, *band, color=style["color"], alpha=0.1, lw=0)
        if (place := ax.get_subplotspec()) and place.is_first_col():
            ax.set_ylabel(textwrap.fill(self.label, 30))
        ax.grid(axis="y", alpha=0.25)
