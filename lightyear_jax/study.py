"""A whole study in one call: a sweep, and then its report."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from lightyear_jax.config import dotted
from lightyear_jax.config.grid import Plan
from lightyear_jax.core.errors import warn
from lightyear_jax.core.scores import counted
from lightyear_jax.host import files
from lightyear_jax.reporting.findings import Report
from lightyear_jax.reporting.write import report
from lightyear_jax.runs.running import sweep as sweeps


def sweep(
    config: dotted.Source,
    out: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    shard: str | tuple[int, int] = (0, 1),
    model: Any = None,
    data: Any = None,
    method: Any = None,
    attack: Any = None,
    stages: Sequence[Any] | None = None,
) -> Report | None:
    """Run the cells of a sweep that are not finished, and report on all, as `lightyear sweep` does.

    Args:
      config: a mapping or a TOML file, which may have the tables `grid`, `variants` and `tune`.
      out: the sweep's folder.
      overrides: keys that hold for every run, like the command's `key=value`.
      shard: (I, N) runs every Nth run from the Ith. With N above 1, nothing is reported.
      model, data, method, attack, stages: as for `run`, for every run.

    Raises:
      InputError: if the config or the data is refused. One cell that fails is only warned of.

    >>> config = {"rounds": 0, "method.name": "local", "data.clients": 2, "model.hidden": 1}
    >>> sweep(config | {"grid": {"seed": [0, 1]}}, "out/study").runs.status.tolist()
    ['done', 'done']
    """
    folder, part = files.folder_of(out), sweeps.shard_of(shard)
    objects = {"model": model, "data": data, "method": method, "attack": attack, "stages": stages}
    if failures := sweeps.sweep(Plan.of(config, overrides or {}, **objects), folder, part):
        warn(
            f"The sweep could not finish {counted(failures, 'run')}. The reasons are printed above."
        )
    return report(folder) if part[1] == 1 else None
