"""CSV files and spreadsheets as people save them, as columns of text."""

from collections.abc import Callable
from pathlib import Path

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import vocabulary
from lightyear_jax.data.dataset import SHRINK
from lightyear_jax.data.formats import media
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.table import Table, bare
from lightyear_jax.host import machine, tables

SUFFIXES = (".csv", ".tsv", ".tab", *tables.WORKBOOKS)


def read(path: Path, options: DataOptions) -> Table | None:
    """None if no row near the top is a header. A bare list of images needs none."""
    machine.require_ram(30 * path.stat().st_size, f"Parsing {path}", SHRINK)
    given = {bare(name.partition("[")[0]) for names in options.columns.values() for name in names}

    def naming(*wanted: str, least: int = 2) -> Callable[[list[str]], bool]:
        def is_known(cell: str) -> bool:
            role = "y" if bare(cell) == "y" else vocabulary.named(cell)  # which may also say yes
            role = role or ("id" if vocabulary.is_identifier(cell) else None)
            return role in wanted or bare(cell.partition("[")[0]) in given

        return lambda cells: (
            sum(map(bool, cells)) >= least
            and any(map(is_known, cells))
            and not any(map(media.is_name, cells))
        )

    lines = tables.under_header(
        path,
        naming("label", "mask"),
        naming("y", "input", "site", "patient", "split", "id"),
        lambda cells: naming("input", least=1)(cells) or media.is_name(cells[0]),
    )
    if lines is None:
        return None
    (_, header), *rows = [(0, ["path"]), *lines] if media.is_name(lines[0][1][0]) else lines
    if not rows:
        raise InputError(f"{path} has a header and nothing else. Add a row for each sample.")
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {line} has {len(cells)} cells under {len(header)} headers. "
                "Put quotes around a cell that holds the delimiter."
            )
    columns: dict[str, list[str]] = {}
    for at, name in enumerate(header):
        if name in columns and name:
            raise InputError(f"{path} has two columns called {name}. Keep one.")
        if any(cells := [cells[at] if at < len(cells) else "" for _, cells in rows]) or name:
            columns[name] = cells
    numbers = [line for line, _ in rows]
    return Table(str(path), columns, lambda row: f"{path}, row {numbers[row]}", lines=numbers)
