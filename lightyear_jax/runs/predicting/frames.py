"""A run's records as data frames."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from lightyear_jax.runs.storing.folder import Record

if TYPE_CHECKING:
    from pandas import DataFrame


def of_diagnostics(lines: Iterable[Record], clients: int, sites: list[str]) -> "DataFrame":
    import pandas as pd  # slow to import

    rows = [row for line in lines for row in _by_client(line, clients, sites)]
    return pd.DataFrame(rows, columns=None if rows else ["round", "client"])


def of_details(rows: list[Record]) -> "DataFrame":
    import pandas as pd

    return pd.DataFrame(rows, columns=None if rows else ["client"]).astype({"client": "Int64"})


def _by_client(line: Record, clients: int, sites: list[str]) -> Iterator[Record]:
    """A list with an entry for each client is dealt out. Any other value is repeated."""
    if line.keys() == {"round"}:
        return
    ids, absent = line.get("cohort", range(clients)), set(line.get("absent", ()))
    values = {key: one for key, one in line.items() if key not in ("round", "cohort", "absent")}
    for place, client in enumerate(ids):
        row: dict[str, Any] = {"round": line["round"], "client": client}
        row |= {"site": sites[client]} if sites else {}
        row |= {"absent": client in absent} if "absent" in line else {}
        for key, one in values.items():
            row[key] = one[place] if isinstance(one, list) and len(one) == len(ids) else one
        if "accepted" in row and isinstance(row.get("scores"), dict):  # JSON's keys are text
            row["scores"] = {int(sender): score for sender, score in row["scores"].items()}
        yield row
