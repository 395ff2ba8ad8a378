"""The loop that runs, records, saves and resumes an experiment."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightyear_jax.config import dotted, loading, parsing
from lightyear_jax.config.resolved import Config
from lightyear_jax.core.errors import for_stored_run, refuse_new
from lightyear_jax.host.plugins import FROM_PYTHON
from lightyear_jax.methods import State
from lightyear_jax.runs.evaluating import details, evaluation
from lightyear_jax.runs.placing import devices, watchdog
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.predicting.result import Result, load
from lightyear_jax.runs.preparing.experiment import Experiment, prepare
from lightyear_jax.runs.running import bursts, records, stopping, tuning
from lightyear_jax.runs.storing.checkpoints import Checkpoints
from lightyear_jax.runs.storing.folder import Record, RunFolder
from lightyear_jax.runs.storing.upgrades import FORMAT_VERSION

Watcher = Callable[[Record], None]
"""Is shown each round's metrics."""

_LEAST_SECONDS_BETWEEN_SAVES = 30


def run(
    config: dotted.Source,
    out: str | os.PathLike[str] | None = None,
    *,
    model: Any = None,
    data: Any = None,
    method: Any = None,
    attack: Any = None,
    stages: Sequence[Any] | None = None,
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

    Raises:
      InputError: if the config or the data is refused.

    >>> result = run({"method.name": "fedavg", "rounds": 1, "data.clients": 2, "model.hidden": 1})
    >>> result.summary["status"], len(result.summary["per_client"])
    ('done', 2)
    """
    parsed = parsing.load(
        config, model=model, data=data, method=method, attack=attack, stages=stages
    )
    devices.available(parsed.compute)  # hosts meet before one of them is slower to read
    return execute(prepare_for(out, loading.load(parsed)), out)


def prepare_for(out: str | os.PathLike[str] | None, loaded: loading.LoadedConfig) -> Experiment:
    """The experiment, as a continuation of the run in `out` if there is one."""
    if out is None:
        return prepare(loaded)
    folder = RunFolder(out)
    folder.check_same_run(loaded.identity, loaded.code)
    folder.warn_if_outdated()
    return prepare(loaded, folder.description)


def execute(
    experiment: Experiment, out: str | os.PathLike[str] | None, watch: Watcher = lambda line: None
) -> Result:
    if out is None:
        return _Run(experiment, None).finish(watch)
    folder, config = RunFolder(out), experiment.config
    with folder.locked() if devices.is_leader() else nullcontext():
        folder.check_same_run(experiment.loaded.identity, experiment.loaded.code)
        folder.check_within(config.run.rounds)
        if devices.largest(is_finished(folder, config)):
            if devices.is_leader() and folder.config is None:
                folder.write_config(records.as_toml(config.dotted_keys()))
            return load(out, model=config.model.part if config.model.name == FROM_PYTHON else None)
        return _Run(experiment, folder).finish(watch)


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


class _Run:
    def __init__(self, experiment: Experiment, folder: RunFolder | None) -> None:
        is_new = folder is None or folder.description is None
        chunk = tuning.fastest_chunk(experiment) if is_new else None
        experiment = experiment.with_chunk(chunk) if chunk else experiment
        self.experiment, self.config = experiment, experiment.config
        seed, deterministic = self.config.run.seed, self.config.compute.deterministic
        self.programs = Programs(experiment.method, experiment.federation(), seed, deterministic)
        self.checkpoints = Checkpoints(folder.path) if folder else None
        self.folder = folder if devices.is_leader() else None
        restored = self._restore(folder) if folder else None
        self.state = restored or self.programs.init()
        self.programs.federation = experiment.with_features(
            self.programs.federation, self.state.shared.get("frozen")
        )
        self.saved_round = int(self.state.round)
        self.metrics = folder.metrics[: self.saved_round] if folder else []
        self.description = records.description(experiment) | ({"chunk": chunk} if chunk else {})
        self.last_seconds: float | None = None
        self.step = self.programs.stepper(self.state)
        if folder:
            self._check_length(folder)
        devices.largest(0)  # every process has read the folder before the leader changes it
        if self.folder and self.checkpoints:
            text = records.as_toml(self.config.dotted_keys())
            self.folder.begin(self.description, text, self.saved_round)
            self.checkpoints.discard_after(self.saved_round)
        self.next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES

    def finish(self, watch: Watcher) -> Result:
        scores = None
        with stopping.deferred_signals(bool(self.checkpoints)) as signals:
            while not self._is_over():
                scores = self._advance(watch)
                signal = devices.largest(max(signals, default=0))
                if signal or self._is_over() or self._is_save_due():
                    self._save()
                if signal:
                    stopping.stop(signal)
            summary = self._summary(scores or self._evaluate())
            if self.checkpoints and summary["status"] == "done":
                self._store_details(has_global=summary["global"] is not None)
            if self.folder:
                self.folder.finish(summary)
        if signals:
            stopping.stop(signals[0])
        method = self.experiment.method
        state, programs = self.state, self.programs
        return Result(
            summary,
            self.metrics,
            self.description,
            lambda: (
                method.trainer.model.whole,
                (*method.model_parts(state), programs.global_model(state)),
            ),
        )

    def _restore(self, folder: RunFolder) -> State | None:
        axis = self.experiment.arrays.axis
        checkpoints, done = Checkpoints(folder.path), len(folder.metrics)
        if not done:
            return None
        negated = (folder.description or {}).get("negated", {})
        return checkpoints.restore(self.programs.state_shapes(), axis, done, negated)

    def _check_length(self, folder: RunFolder) -> None:
        """Refuse to go on with rounds that were run as part of another total."""
        config = self.config
        planned = (folder.config or {}).get("rounds", config.run.rounds)
        if not self.saved_round or planned == config.run.rounds:
            return
        is_own = any(key.endswith(".name") and key != "model.name" for key, *_ in config.own_parts)
        if config.needs.total_rounds or (is_own and self.programs.reads_rounds(self.state)):
            with for_stored_run((folder.description or {}).get("may_lengthen", False)):
                refuse_new(
                    f"This run's schedule depends on the total number of rounds, and the first "
                    f"{self.saved_round} ran as part of {planned}. For the result of "
                    f"{config.run.rounds}, choose another --out."
                )

    def _is_over(self) -> bool:
        diverged = bool(self.metrics and self.metrics[-1].get("diverged"))
        return diverged or len(self.metrics) >= self.config.run.rounds

    def _advance(self, watch: Watcher) -> Record:
        """Run and record a burst of rounds, and return the last one's scores if it is evaluated."""
        done, config = len(self.metrics), self.config
        periods = (config.eval.every, config.checkpoint.every, config.run.rounds)
        to_pause = min(period - done % period for period in periods if period)
        count = bursts.length(to_pause, self.last_seconds)
        with self._watched():
            self.state, results = bursts.run(self.step, self.state, count)
        for round, (info, seconds) in enumerate(results, done + 1):
            is_due = round % config.eval.every == 0 or round == config.run.rounds
            scores = self._evaluate() if is_due else {}
            sent = int(info["bytes_sent"]) if "bytes_sent" in info else None
            line = {"round": round, "seconds": seconds, "bytes_sent": sent, **scores}
            self.metrics.append(line)
            if self.folder:
                self.folder.append(line, records.diagnostics(round, info, config.data.clients))
            watch(line)
        self.last_seconds = max(seconds for _, seconds in results)
        return scores

    def _evaluate(self) -> Record:
        with self._watched():
            return evaluation.evaluate(self.experiment, self.programs, self.state)

    def _watched(self) -> AbstractContextManager[None]:
        """For work on the devices alone: a slow disk or a paused terminal is no deadlock."""
        is_split = devices.is_one_cpu() and self.experiment.arrays.axis.mesh.size > 1
        return watchdog.watching() if is_split else nullcontext()

    def _store_details(self, has_global: bool) -> None:
        if details.are_wanted(self.experiment):
            with self._watched():
                found = details.of(self.experiment, self.programs, self.state, has_global)
            if self.folder:
                self.folder.write_details(*found)

    def _is_save_due(self) -> bool:
        if every := self.config.checkpoint.every:
            return len(self.metrics) % every == 0
        return bool(devices.largest(time.monotonic() >= self.next_save))

    def _save(self) -> None:
        if self.checkpoints is None or not self.config.checkpoint.keep:
            return
        global_model = self.programs.global_model(self.state)
        started = time.monotonic()
        if self.folder:
            self.folder.sync()
        parts = self.experiment.method.model_parts(self.state)
        self.checkpoints.save(self.state, parts, global_model, self.config.checkpoint.keep)
        pause = max(_LEAST_SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - started))
        self.next_save = time.monotonic() + pause

    def _summary(self, scores: Record) -> Record:
        experiment, mesh = self.experiment, self.experiment.arrays.axis.mesh
        spent, reasons = {}, evaluation.null_reasons(experiment, scores)
        if privacy := experiment.method.privacy:
            spent = privacy.spent(len(self.metrics))
            if spent["epsilon"] is None:
                reasons["epsilon"] = privacy.gap or "the noise is too small"
        summary = {
            "format_version": FORMAT_VERSION,
            "status": "diverged" if scores.get("diverged") else "done",
            "round": len(self.metrics),
            "metric": str(self.config.eval.metric),
            **{key: value for key, value in scores.items() if key != "diverged"},
            **spent,
            "null_reasons": reasons,
            "attackers": experiment.attackers.tolist(),
            "client_sizes": experiment.arrays.assignment.sizes.sum(0).tolist(),
            "data_hash": experiment.loaded.dataset.digest,
            "device": mesh.devices.flat[0].device_kind,
            "devices": int(mesh.size),
            "versions": records.versions(),
        }
        if self.config.eval.ranked_average:
            summary["ranked_average"] = evaluation.ranked_average(
                experiment, self.programs, self.state
            )
        return summary
