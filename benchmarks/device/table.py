"""The check's table. It is saved at each new figure, so a check that is cut short leaves it."""

from collections import defaultdict
from pathlib import Path

from benchmarks.device.cases import CASES

TOLERANCE, PEER_TOLERANCE = 0.02, 0.08
"""Shares of the update's norm. Adam, ReLU and an adaptive solver magnify rounding this much."""
WAYS = ("loop", "vmap")
_COLUMNS = [
    *("Round", "Off the CPU's by", "Compile (s)", "Seconds (chunk), the default first"),
    *("PyTorch loop (s)", "PyTorch vmap (s)", "The default's speed over the better"),
]


class Table:
    def __init__(self, file: Path, title: str) -> None:
        self._file, self._title = file, title
        self._cells: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._seconds: dict[tuple[str, str], float] = {}
        self.passes = True
        file.parent.mkdir(parents=True, exist_ok=True)

    def agreement(self, name: str, off: float) -> None:
        self._add(name, "off", f"{off:.1e}", off <= TOLERANCE)

    def ours(self, name: str, seconds: float, chunk: int, compiling: float) -> None:
        if (name, "ours") not in self._seconds:
            self._seconds[name, "ours"] = seconds
            self._add(name, "compile", f"{compiling:.0f}")
        self._add(name, "ours", f"{seconds:.3g} ({chunk})")

    def peer(self, name: str, way: str, seconds: float, off: float) -> None:
        self._seconds[name, way] = seconds
        self._add(name, way, f"{seconds:.3g}", off <= PEER_TOLERANCE)

    def failure(self, name: str, column: str) -> None:
        self.passes = False
        self._add(name, column, "**fails**")

    def __str__(self) -> str:
        rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(self._row, CASES)]
        return "\n".join([self._title, "", *(f"| {' | '.join(row)} |" for row in rows), ""])

    def _add(self, name: str, column: str, text: str, agrees: bool = True) -> None:
        self.passes &= agrees
        self._cells[name, column].append(text if agrees else f"{text} **differs**")
        self._file.write_text(str(self))

    def _row(self, name: str) -> list[str]:
        cells = [", ".join(self._cells[name, key]) for key in ("off", "compile", "ours", *WAYS)]
        ours = self._seconds.get((name, "ours"))
        theirs = [self._seconds[name, way] for way in WAYS if (name, way) in self._seconds]
        return [name, *cells, f"{min(theirs) / ours:.3g}" if ours and theirs else ""]
