"""Progress bars, on standard error."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def bars(shown: bool = True) -> Progress:
    text = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(30), MofNCompleteColumn(), TimeElapsedColumn(), text)
    return Progress(*columns, console=console, disable=not shown)
