"""What `report` and `sweep` return."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lightyear_jax.reporting import formats
from lightyear_jax.reporting.tables import Table
from lightyear_jax.runs.storing.folder import Record

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Report:
    """A notebook shows it whole, and `print` shows its main tables.

    Attributes:
      page: the path of `report.html`.
      files: the tables and figures beside it.
    """

    page: Path
    files: list[Path] = field(repr=False)
    main_tables: list[Table] = field(repr=False)
    _html: str = field(repr=False)
    _records: dict[str, Callable[[], Iterable[Record]]] = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(map(formats.text, self.main_tables))

    def _repr_html_(self) -> str:
        return self._html

    @cached_property
    def table(self) -> "DataFrame":
        """`table.csv`: a row for each cell and score."""
        return self._frame("table").astype({"clients": "Int64"})

    @cached_property
    def tidy(self) -> "DataFrame":
        """`tidy.csv`: a row for each number of each round of each run."""
        return self._frame("tidy")

    @cached_property
    def runs(self) -> "DataFrame":
        """A row for each run: its labels, `seed`, `chosen`, `status`, and a `folder` to `load`."""
        return self._frame("runs")

    def _frame(self, name: str) -> "DataFrame":
        import pandas as pd  # slow to import

        return pd.DataFrame(self._records[name]())
