"""Figures fit for print, each as a PDF and a PNG."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lightyear_jax.core.errors import human_bytes, human_time
from lightyear_jax.report import (
    acceptance,
    cases,
    class_mix,
    classes,
    heat_map,
    participation,
    tables,
    trust,
)
from lightyear_jax.report.leaderboard import Leaderboard
from lightyear_jax.report.panels import MOST_CLIENTS, pages, seed_of, title_of
from lightyear_jax.report.results import Group, Run, are_fractions
from lightyear_jax.report.tables import Layout

_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a dollar sign in a label is text
    "savefig.dpi": 200,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#000000", "#56b4e9"]
_AXES = {
    "round": "round",
    "bytes_total": "bytes sent in all",
    "simulated_seconds": "simulated time",
}
_TIMES = (1e-3, 1e-2, 0.1, 1, 10, 60, 600, 3600, 36_000, 864_000, 8_640_000)
_DASHES = ["-", "--", ":", "-."]


@dataclass(frozen=True)
class Figures:
    groups: list[Group]
    layout: Layout
    metric: str
    best: bool
    label: str
    shows_cases: bool = False

    def write(self, folder: Path) -> list[Path]:
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("*"):
            if stale.suffix in (".png", ".pdf") and stale.stem.partition("-")[0] in _NAMES:
                stale.unlink()
        written = []
        with mpl.rc_context(_STYLE):
            for name in _NAMES:
                for page, figure in enumerate(getattr(self, name)(), 1):
                    path = folder / (name if page == 1 else f"{name}-{page}")
                    _save(figure, path)
                    written.append(path.with_suffix(".png"))
        return written

    def curves(self) -> Iterator[Figure]:
        return self._line_pages(self.layout.columns, lambda ax, g: self._curves(ax, g, "round"))

    def bytes(self) -> Iterator[Figure]:
        if any(run.lines[-1].get("bytes_total") for group in self.groups for run in group.done):
            yield from self._line_pages(
                self.layout.columns, lambda ax, g: self._curves(ax, g, "bytes_total")
            )

    def time(self) -> Iterator[Figure]:
        if any("simulated_seconds" in run.lines[-1] for group in self.groups for run in group.done):
            yield from self._line_pages(
                self.layout.columns, lambda ax, g: self._curves(ax, g, "simulated_seconds")
            )

    def participation(self) -> Iterator[Figure]:
        runs = self._examples(lambda run: participation.of(run) is not None)
        return self._run_pages(runs, participation.draw, 2.9)

    def attackers(self) -> Iterator[Figure]:
        if "attack.clients" in self.groups[0].labels:
            facets = [key for key in self.layout.columns if key != "attack.clients"]
            yield from self._line_pages(facets, self._by_attackers, without=["attack.clients"])

    def epsilon(self) -> Iterator[Figure]:
        if (varied := self._privacy_keys) and any(g.epsilon for g in self.groups):
            facets = [key for key in self.layout.columns if key not in varied]
            yield from self._line_pages(facets, self._by_epsilon, without=varied)

    def leaderboard(self) -> Iterator[Figure]:
        board = Leaderboard.of(self.groups, self.metric, self.best)
        if board and len(self.groups) <= heat_map.MOST_CELLS:
            yield heat_map.draw(board, self.label)

    def acceptance(self) -> Iterator[Figure]:
        if runs := self._selecting_runs:
            figure = Figure(figsize=(1 + 2 * len(runs), 4.4), layout="constrained")
            acceptance.draw(figure, runs)
            yield figure

    def trust(self) -> Iterator[Figure]:
        for figure, panels in pages(list(self._selecting_runs.items()), 2.9):
            for ax, (title, run) in panels:
                trust.draw(ax, run)
                ax.set_title(title)
            figure.supxlabel(
                "An arrow points to the peer that was accepted, and is darker the more often.",
                size=8,
            )
            yield figure

    def classes(self) -> Iterator[Figure]:
        return self._run_pages(self._detailed_runs, classes.draw_map)

    def confusion(self) -> Iterator[Figure]:
        runs = {
            k: run
            for k, run in self._detailed_runs.items()
            if classes.confusion_of(run) is not None
        }
        return self._run_pages(runs, classes.draw_confusion)

    def cases(self) -> Iterator[Figure]:
        for title, run in self._detailed_runs.items() if self.shows_cases else ():
            if run.folder and (found := run.folder.cases) and (about := run.folder.description):
                yield cases.draw(found, about["classes"], title)

    def overview(self) -> Iterator[Figure]:
        """A sweep of one column, on one page."""
        if (runs := self._selecting_runs) and not self.layout.columns:
            figure = Figure(figsize=(max(7, 1 + 1.9 * len(runs)), 7), layout="constrained")
            top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[3, 4]).flat
            self._curves(top.subplots(), self.groups, "round")
            top.legend(*self._legend(), title=self._seeds, loc="outside right center")
            acceptance.draw(bottom, runs)
            yield figure

    def class_mix(self) -> Iterator[Figure]:
        return class_mix.draw(self.groups)

    @cached_property
    def _selecting_runs(self) -> dict[str, Run]:
        def selects(run: Run) -> bool:
            records = run.folder.diagnostics if run.folder else []
            is_whole = records and len(records) >= len(run.lines) and "accepted" in records[0]
            return bool(is_whole and len(records[0]["accepted"]) <= MOST_CLIENTS)

        return self._examples(selects)

    @cached_property
    def _detailed_runs(self) -> dict[str, Run]:
        return self._examples(lambda run: classes.model_shown(run) is not None)

    def _examples(self, fits: Callable[[Run], bool]) -> dict[str, Run]:
        """By their titles, the first seed of a few cells of the last column."""
        column = self.layout.column_of(self.groups[-1])
        runs: dict[str, Run] = {}
        for group in self.groups:
            run = next((run for run in group.runs if run.summary), None)
            if self.layout.column_of(group) == column and len(runs) < 6 and run and fits(run):
                runs["\n".join(filter(None, [self._series(group), column, seed_of(run)]))] = run
        return runs

    def _run_pages(
        self, runs: dict[str, Run], draw: Callable[[Axes, Run], None], side: float | None = None
    ) -> Iterator[Figure]:
        side = side or max(map(classes.inches, runs.values()), default=0)
        for figure, panels in pages(list(runs.items()), side):
            for ax, (title, run) in panels:
                draw(ax, run)
                ax.set_title(title)
            yield figure

    @cached_property
    def _scale(self) -> int:
        return 100 if are_fractions(self.groups, self.metric) else 1

    @cached_property
    def _privacy_keys(self) -> list[str]:
        keys = ("privacy", "privacy.epsilon", "privacy.noise")
        return [key for key in self.groups[0].labels if key in keys]

    @cached_property
    def _seeds(self) -> str:
        """What a line stands for."""
        seeds = {seed_of(run) for group in self.groups for run in group.done}
        return seeds.pop() if len(seeds) == 1 else "mean ± deviation\nover seeds"

    def _series(self, group: Group, without: Sequence[str] = ()) -> str:
        return ", ".join(group.names[key] for key in self.layout.rows if key not in without)

    def _styles(self, without: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
        names = dict.fromkeys(self._series(group, without) for group in self.groups)
        return {
            name: {"color": COLOURS[index % 7], "linestyle": _DASHES[index // 7 % 4]}
            for index, name in enumerate(names)
        }

    def _legend(self, without: Sequence[str] = ()) -> tuple[list[Line2D], list[str]]:
        styles = self._styles(without)
        return [Line2D([], [], **style) for style in styles.values()], list(styles)

    def _line_pages(
        self,
        facets: Sequence[str],
        draw: Callable[[Axes, list[Group]], None],
        without: Sequence[str] = (),
    ) -> Iterator[Figure]:
        panels = defaultdict(list)
        for group in self.groups:
            panels[title_of(group, facets)].append(group)
        for figure, page in pages(list(panels.items())):
            for ax, (title, groups) in page:
                draw(ax, groups)
                ax.set_title(title)
            figure.legend(*self._legend(without), title=self._seeds, loc="outside right upper")
            yield figure

    def _band(
        self, ax: Axes, points: list[tuple[float, list[float]]], style: dict[str, Any]
    ) -> None:
        """The mean over seeds, in a band of one standard deviation."""
        scale = self._scale
        x = [place for place, _ in points]
        mean = scale * np.array([np.mean(seeds) if seeds else np.nan for _, seeds in points])
        deviation = scale * np.array([tables.spread(seeds) or 0 for _, seeds in points])
        ax.plot(x, mean, marker="o" if len(x) < 10 else None, **style)
        band = np.array([mean - deviation, mean + deviation])
        band = band.clip(0, 100) if scale > 1 else band
        ax.fill_between(x, *band, color=style["color"], alpha=0.1, lw=0)
        if (place := ax.get_subplotspec()) and place.is_first_col():
            ax.set_ylabel(textwrap.fill(self.label, 30))
        ax.grid(axis="y", alpha=0.25)

    def _curves(self, ax: Axes, groups: list[Group], along: str) -> None:
        styles = self._styles()
        for group in groups:
            points = [
                (
                    float(np.mean([line[along] for line in lines])),
                    [line[self.metric] for line in lines],
                )
                for lines in zip(*(run.lines for run in group.done), strict=True)
                if all(line.get(self.metric) is not None and line.get(along) for line in lines)
            ]
            if along != "round":
                points = [(math.log10(place), seeds) for place, seeds in points]
            self._band(ax, points, styles[self._series(group)])
        ax.set_xlabel(_AXES[along])
        ax.xaxis.set_major_locator(MaxNLocator(5 if along == "round" else 4, integer=True))
        low, high = ax.get_xlim()
        if along == "bytes_total":
            ax.set_xlim(math.floor(low), math.ceil(high))
            ax.xaxis.set_major_formatter(lambda power, _: human_bytes(10**power))
        elif along != "round":
            ax.xaxis.set_major_formatter(lambda power, _: human_time(10**power))
            if len(ticks := [tick for tick in np.log10(_TIMES) if low <= tick <= high]) > 1:
                ax.set_xticks(ticks[:: -(-len(ticks) // 4)])

    def _by_attackers(self, ax: Axes, groups: list[Group]) -> None:
        def count(group: Group) -> int:
            chosen = group.labels["attack.clients"]
            return len(chosen) if isinstance(chosen, list) else int(chosen)

        self._against(ax, groups, count, ["attack.clients"])
        ax.set(xlabel="attackers", xticks=sorted(set(map(count, groups))))

    def _by_epsilon(self, ax: Axes, groups: list[Group]) -> None:
        """A cell that states no ε stands to the right, at ∞."""
        losses = {id(group): group.epsilon for group in groups if group.done}
        stated = sorted({float(f"{loss:.2g}") for loss in losses.values() if loss}) or [1]
        beyond = 3 * stated[-1]
        groups = [group for group in groups if group.done and losses[id(group)] != 0]
        self._against(ax, groups, lambda group: losses[id(group)] or beyond, self._privacy_keys)
        ticks = {loss: f"{loss:g}" for loss in stated[:: -(-len(stated) // 6)]}
        ticks |= {beyond: "∞"} if None in losses.values() else {}
        ax.set(xlabel="ε", xscale="log")
        ax.set_xticks(list(ticks), list(ticks.values()))
        ax.xaxis.minorticks_off()

    def _against(
        self, ax: Axes, groups: list[Group], x: Callable[[Group], float], without: Sequence[str]
    ) -> None:
        """A line through the groups that differ only in the keys `without`."""
        series = defaultdict(list)
        for group in groups:
            point = (x(group), tables.values(group, self.metric, self.best))
            series[self._series(group, without)].append(point)
        styles = self._styles(without)
        for name, points in series.items():
            self._band(ax, sorted(points), styles[name])


_NAMES = (
    *("overview", "curves", "bytes", "time", "attackers", "epsilon", "participation"),
    *("leaderboard", "classes", "confusion", "cases", "trust", "acceptance", "class_mix"),
)


def _save(figure: Figure, path: Path) -> None:
    """Laid out once for both files. A long name widens the page, and is never cut."""
    figure.set_dpi(mpl.rcParams["savefig.dpi"])
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    page = figure.get_tightbbox().padded(0.1)
    figure.savefig(path.with_suffix(".pdf"), bbox_inches=page, metadata={"CreationDate": None})
    figure.savefig(path.with_suffix(".png"), bbox_inches=page)
