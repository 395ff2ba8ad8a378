"""Edge lists as people, spreadsheets, networkx and NumPy write them."""

import re
from pathlib import Path

from lightyear_jax.core.errors import InputError, refuse_new
from lightyear_jax.host import files, tables

_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*")  # #REF! is a broken cell


def read(path: Path, clients: int, directed: bool) -> list[set[int]]:
    """Whom each client hears."""
    text = re.sub("[\"']", " ", _COMMENT.sub("", files.read_text(path)))
    senders: list[set[int]] = [set() for _ in range(clients)]
    header: list[str] = []
    has_edges, weights = False, set()
    for line, cells in tables.rows(text, " ,;|\t\xa0", path):
        cells = [cell for cell in cells if cell]
        numbers = [_number(cell) for cell in cells]
        if not has_edges and set(numbers) == {None} and not re.match(r"\W*\d", cells[0]):
            header = cells
            continue
        ids = [int(n) for n in numbers[:2] if n is not None and n.is_integer() and 0 <= n < clients]
        is_weighted = "weight" in " ".join(header[2:3] + cells[2:]).lower() or (
            len(cells) == 3 and cells[0].isdecimal() and not cells[2].isdecimal()
        )
        # More whole numbers may as well be a row of an adjacency list or matrix.
        if len(ids) < 2 or (cells[2:] and numbers[2] is not None and not is_weighted):
            raise InputError(
                f"{path}, row {line}: {' '.join(cells)!r} is not an edge. "
                f"Write two client ids from 0 to {clients - 1}."
            )
        has_edges = True
        if is_weighted:
            weights |= set(_weight(cells[2:]))
        senders[ids[1]].add(ids[0])
        if not directed:
            senders[ids[0]].add(ids[1])
    if not has_edges:
        raise InputError(f"{path} lists no edges. Write two client ids a row.")
    if len(weights) > 1 or 0 in weights:
        refuse_new(
            f"{path} weighs its edges, and every edge of a graph counts alike here. List only the "
            "edges that you want, without weights."
        )
    return [ids - {client} for client, ids in enumerate(senders)]


def _weight(cells: list[str]) -> list[float]:
    """The number among the cells after an edge's ends, or after their word `weight`."""
    after = " ".join(cells).lower().rpartition("weight")[2]
    return list(map(float, re.findall(r"-?\d*\.?\d+(?:e[+-]?\d+)?", after)[:1]))


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None
