"""Figures fit for print, each as a PDF and a PNG."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightyear_jax.host import files
from lightyear_jax.reporting import (
    acceptance,
    cases,
    class_mix,
    classes,
    formats,
    gains,
    heat_map,
    participation,
    tables,
    trust,
)
from lightyear_jax.reporting.gains import Gains
from lightyear_jax.reporting.leaderboard import Leaderboard
from lightyear_jax.reporting.lines import COLOURS, Lines
from lightyear_jax.reporting.page import Picture
from lightyear_jax.reporting.panels import MOST_CLIENTS, pages, seed_of
from lightyear_jax.reporting.results import Group, Run, are_fractions
from lightyear_jax.reporting.scoreboard import Scoreboard

Drawn = tuple[list[Figure], str] | None
"""The pages of one kind of figure and their caption, if the runs have what it shows."""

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
_NAMES = (
    *("overview", "curves", "gains", "bytes", "time", "attackers", "epsilon", "participation"),
    *("leaderboard", "classes", "confusion", "cases", "trust", "acceptance", "class_mix"),
)
_MOST_EXAMPLES, _GAINS_ON_A_PAGE = 6, 50


@dataclass(frozen=True)
class Figures:
    """It has a method for each of `_NAMES`."""

    board: Scoreboard
    metric: str
    gained: dict[Group, Gains]
    shows_cases: bool = False

    def write(self, folder: Path) -> list[Picture]:
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("*"):
            if stale.suffix in (".png", ".pdf") and stale.stem.partition("-")[0] in _NAMES:
                stale.unlink()
        written = []
        with mpl.rc_context(_STYLE):
            for name in _NAMES:
                figures, caption = getattr(self, name)() or ([], "")
                for page, figure in enumerate(figures, 1):
                    path = folder / (name if page == 1 else f"{name}-{page}")
                    _save(figure, path)
                    part = f" Part {page} of {len(figures)}." * (len(figures) > 1)
                    written.append(Picture(path.with_suffix(".png"), caption + part))
        captions = (f"`{one.file.stem}`: {formats.as_markdown(one.caption)}\n" for one in written)
        files.write_atomically(folder / "captions.md", "\n".join(captions))
        return written

    def curves(self) -> Drawn:
        return self._along("round", "after each round that was evaluated")

    def bytes(self) -> Drawn:
        return self._along("bytes_total", "against all bytes sent so far, on a logarithmic scale")

    def time(self) -> Drawn:
        return self._along("simulated_seconds", "against simulated time, on a logarithmic scale")

    def attackers(self) -> Drawn:
        if "attack.clients" not in self._groups[0].labels:
            return None
        lines = self._lines(["attack.clients"])
        return lines.by_attackers(), self._caption(lines, "against the number of attackers")

    def epsilon(self) -> Drawn:
        keys = ("privacy", "privacy.epsilon", "privacy.noise")
        varied = [key for key in self._groups[0].labels if key in keys]
        if not (varied and any(group.epsilon for group in self._groups)):
            return None
        lines, against = self._lines(varied), "against the privacy loss ε, which is ∞ without noise"
        return lines.by_epsilon(), self._caption(lines, against)

    def gains(self) -> Drawn:
        rows = [(", ".join(group.names.values()), own) for group, own in self.gained.items()]
        scale = 100 if are_fractions(self._groups, "honest_mean") else 1
        figures: list[Figure] = []
        for start in range(0, len(rows), _GAINS_ON_A_PAGE):
            page = dict(rows[start : start + _GAINS_ON_A_PAGE])
            figure = Figure((6.5, max(1.8, 0.8 + 0.16 * len(page))), layout="constrained")
            ax = figure.add_subplot(sharex=figures[0].axes[0] if figures else None)
            gains.draw(ax, page, scale, COLOURS)
            ax.set_xlabel(textwrap.fill(f"gain in {self.board.name()} over training alone", 70))
            figures.append(figure)
        return figures, (
            "Who gains against training alone: a dot to the left of zero loses. "
            f"{gains.counting(self.gained)} The bar is the mean over "
            f"{tables.coverage(list(self.gained), 'honest_mean', self.board.best)}."
        )

    def participation(self) -> Drawn:
        runs = self._examples(lambda run: participation.of(run) is not None)
        caption = "The rounds in which each client took part."
        return self._run_pages(runs, participation.draw, caption, 2.9, shared="y")

    def leaderboard(self) -> Drawn:
        board = Leaderboard.of(self._groups, self.metric, self.board.best)
        if not board or len(self._groups) > heat_map.MOST_CELLS:
            return None
        return [heat_map.draw(board, self._label)], (
            f"The {self._label} of each row under each attack, as a mean over "
            f"{tables.coverage(self._groups, self.metric, self.board.best)}. Blue is better."
        )

    def classes(self) -> Drawn:
        caption = (
            "The test score of each class at each site or client, in the last round. Red is "
            "weak, and a dash is a class that is absent."
        )
        return self._run_pages(self._detailed_runs, classes.draw_map, caption)

    def confusion(self) -> Drawn:
        runs = {k: v for k, v in self._detailed_runs.items() if classes.confusion_of(v) is not None}
        caption = "What each true class was taken for, on all test data in the last round."
        return self._run_pages(runs, classes.draw_confusion, caption)

    def cases(self) -> Drawn:
        figures = [
            cases.draw(found, run.description["classes"], title)
            for title, run in (self._detailed_runs.items() if self.shows_cases else ())
            if run.folder and (found := run.folder.cases)
        ]
        return figures, "Each site's best, median and worst test case by Dice, in the last round."

    def trust(self) -> Drawn:
        caption = (
            "Whose models each client accepted. An arrow points to the peer that was accepted, and "
            "is darker the more often. Attackers are red."
        )
        return self._run_pages(self._selecting_runs, trust.draw, caption, 2.9)

    def acceptance(self) -> Drawn:
        if not (runs := self._selecting_runs):
            return None
        figure = Figure(figsize=(1 + 2 * len(runs), 4.4), layout="constrained")
        acceptance.draw(figure, runs)
        return [figure], (
            "Above, the share of rounds in which each receiver accepted each sender. Below, the "
            "share of honest peers that accepted each sender in each round. A panel is one run."
        )

    def overview(self) -> Drawn:
        """A sweep of one column, on one page."""
        if not (runs := self._selecting_runs) or self.board.layout.columns:
            return None
        figure = Figure(figsize=(max(7, 1 + 1.9 * len(runs)), 7), layout="constrained")
        top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[3, 4]).flat
        lines = self._lines()
        lines.curves(top.subplots(), self._groups, "round")
        lines.add_legend(top, "center")
        acceptance.draw(bottom, runs)
        return [figure], self._caption(lines, "after each round, above who accepted whom")

    def class_mix(self) -> Drawn:
        caption = "The samples of each class that each client holds, over all of its splits."
        return class_mix.draw(self._groups), caption

    @property
    def _groups(self) -> list[Group]:
        return self.board.groups

    @cached_property
    def _label(self) -> str:
        return self.board.meaning(self.metric)

    def _lines(self, without: Sequence[str] = ()) -> Lines:
        board = self.board
        return Lines(board.groups, board.layout, self.metric, board.best, self._label, without)

    def _along(self, cost: str, words: str) -> Drawn:
        if not any(run.lines[-1].get(cost) for group in self._groups for run in group.done):
            return None
        lines = self._lines()
        return lines.along(cost), self._caption(lines, words)

    def _caption(self, lines: Lines, words: str) -> str:
        return f"The {self._label} {words}. {lines.explanation}"

    @cached_property
    def _selecting_runs(self) -> dict[str, Run]:
        def selects(run: Run) -> bool:
            records = run.diagnostics
            is_whole = records and len(records) == len(run.lines) and "accepted" in records[0]
            return bool(is_whole and len(records[0]["accepted"]) <= MOST_CLIENTS)

        return self._examples(selects)

    @cached_property
    def _detailed_runs(self) -> dict[str, Run]:
        return self._examples(lambda run: classes.model_shown(run) is not None)

    def _examples(self, fits: Callable[[Run], bool]) -> dict[str, Run]:
        """By their titles, the first seed of a few cells of the last column."""
        layout, runs = self.board.layout, dict[str, Run]()
        column = layout.column_of(self._groups[-1])
        for group in self._groups:
            run = next((run for run in group.runs if run.summary), None)
            if (
                layout.column_of(group) == column
                and len(runs) < _MOST_EXAMPLES
                and run
                and fits(run)
            ):
                title = [", ".join(layout.row_of(group)), column, seed_of(run)]
                runs["\n".join(filter(None, title))] = run
        return runs

    def _run_pages(
        self,
        runs: dict[str, Run],
        draw: Callable[[Axes, Run], None],
        caption: str,
        side: float | None = None,
        shared: str = "",
    ) -> Drawn:
        side = side or max(map(classes.inches, runs.values()), default=0)
        laid_out = pages(list(runs.items()), side, shared)
        for ax, (title, run) in (panel for _, panels in laid_out for panel in panels):
            draw(ax, run)
            ax.set_title(title)
        which = f" A panel is one run, for {len(runs)} of the {len(self._groups):,} cells."
        return [figure for figure, _ in laid_out], caption + which * (len(self._groups) > len(runs))


def _save(figure: Figure, path: Path) -> None:
    """Laid out once for both files. A long name widens the page, and is never cut."""
    figure.set_dpi(mpl.rcParams["savefig.dpi"])
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    page = figure.get_tightbbox().padded(0.1)
    figure.savefig(path.with_suffix(".pdf"), bbox_inches=page, metadata={"CreationDate": None})
    figure.savefig(path.with_suffix(".png"), bbox_inches=page)
