"""Running an experiment to its end, in a folder or without one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from lightyear_jax.config import dotted, loading, parsing
from lightyear_jax.config.resolved import Config
from lightyear_jax.host.plugins import FROM_PYTHON
from lightyear_jax.runs.placing import devices
from lightyear_jax.runs.predicting.result import Result, load
from lightyear_jax.runs.preparing.experiment import Experiment, prepare
from lightyear_jax.runs.running import callbacks, company, records
from lightyear_jax.runs.running.callbacks import Callback
from lightyear_jax.runs.running.run import Run, Watcher
from lightyear_jax.runs.storing import upgrades
from lightyear_jax.runs.storing.folder import RunFolder


def run(
    config: dotted.Source,
    out: str | os.PathLike[str] | None = None,
    *,
    model: Any = None,
    data: Any = None,
    method: Any = None,
    attack: Any = None,
    stages: Sequence[Any] | None = None,
    callback: Callback | None = None,
) -> Result:
    """Run one experiment, or resume it.

    Args:
      config: a mapping of the config's tables or dotted keys, or the path of a TOML file.
      out: the run's folder. Without one, nothing is written.
      model: a linen or NNX module, or a factory of one, in place of `model.name`.
      data: a mapping with the keys of an `.npz` source, or `(x, y)`, in place of `data.source`.
      method: a rule or a whole method, or a factory of one, in place of `method.name`.
      attack: an `Attack`, or a factory of one, in place of `attack.name`.
      stages: a list of `Stage`s, which act after the config's own.
      callback: is called after each evaluation with that round's metrics. If it returns True, the
        run is saved and ends there. If it raises, the run is saved first.

    Raises:
      InputError: if the config or the data is refused.

    >>> result = run({"method.name": "fedavg", "rounds": 1, "data.clients": 2, "model.hidden": 1})
    >>> result.summary["status"], len(result.summary["per_client"])
    ('done', 2)
    """
    callbacks.check(callback)
    parsed = parsing.load(
        config, model=model, data=data, method=method, attack=attack, stages=stages
    )
    devices.available(parsed.compute)  # hosts meet before one of them is slower to read
    return execute(prepare_for(out, loading.load(parsed)), out, callback=callback)


def prepare_for(out: str | os.PathLike[str] | None, loaded: loading.LoadedConfig) -> Experiment:
    """The experiment, as a continuation of the run in `out` if there is one."""
    if out is None:
        return prepare(loaded)
    folder = RunFolder(out)
    loaded = upgrades.as_begun(loaded, folder.description)
    folder.check_same_run(loaded.identity, loaded.code)
    folder.warn_if_outdated()
    return prepare(loaded, folder.description)


def execute(
    experiment: Experiment,
    out: str | os.PathLike[str] | None,
    watch: Watcher = lambda line: None,
    callback: Callback | None = None,
) -> Result:
    if out is None:
        return _finished(Run(experiment, None, callback), watch)
    folder, config = RunFolder(out), experiment.config
    with holding(folder, experiment):
        if devices.largest(is_finished(folder, config)):
            if devices.is_leader() and folder.config is None:
                folder.write_config(records.as_toml(config.dotted_keys()))
            return load(out, model=config.model.part if config.model.name == FROM_PYTHON else None)
        return _finished(Run(experiment, folder, callback), watch)


@contextmanager
def holding(folder: RunFolder, experiment: Experiment) -> Iterator[None]:
    """Lock the folder, and refuse it if the experiment does not continue what is there."""
    with folder.locked() if devices.is_leader() else nullcontext():
        folder.check_same_run(experiment.loaded.identity, experiment.loaded.code)
        folder.check_within(experiment.config.run.rounds)
        yield


def _finished(run: Run, watch: Watcher) -> Result:
    company.finish([run], watch)
    return run.result()


def is_finished(folder: RunFolder, config: Config) -> bool:
    summary, rounds = folder.summary, config.run.rounds
    if summary is None:
        return False
    if len(folder.metrics) < summary["round"]:
        folder.warn_of_damage("metrics.jsonl")
        return False
    if summary["status"] == "diverged":
        return bool(summary["round"] <= rounds)
    lacks_cases = config.eval.cases and not (folder.path / "cases.npz").exists()
    return summary["round"] == rounds and not lacks_cases
