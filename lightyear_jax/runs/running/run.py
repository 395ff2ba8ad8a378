"""A run in progress: its state, and how it is recorded, saved and resumed."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from lightyear_jax.core.errors import for_stored_run, refuse_new
from lightyear_jax.data.dataset import Rows
from lightyear_jax.methods import Info, State
from lightyear_jax.methods.rounds.timing import SECONDS
from lightyear_jax.runs.evaluating import details, evaluation
from lightyear_jax.runs.placing import devices, watchdog
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.predicting.result import Result
from lightyear_jax.runs.preparing.experiment import Experiment
from lightyear_jax.runs.running import callbacks, records, tuning
from lightyear_jax.runs.running.callbacks import Callback
from lightyear_jax.runs.storing.checkpoints import Checkpoints
from lightyear_jax.runs.storing.folder import Record, RunFolder
from lightyear_jax.runs.storing.upgrades import FORMAT_VERSION

Watcher = Callable[[Record], None]
"""Is shown each round's metrics."""

_LEAST_SECONDS_BETWEEN_SAVES = 30


class Run:
    def __init__(
        self, experiment: Experiment, folder: RunFolder | None, callback: Callback | None = None
    ) -> None:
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
        self._scores: Record = {}
        self._callback, self._is_stopped = callback, False
        self._infos: list[Info] = []  # of a run without a folder
        started = time.monotonic()
        self.program = self.programs.compiled_step(self.state) if self.config.run.rounds else None
        self.compile_seconds = time.monotonic() - started
        if folder:
            self._check_length(folder)
        devices.largest(0)  # every process has read the folder before the leader changes it
        if self.folder and self.checkpoints:
            text = records.as_toml(self.config.dotted_keys())
            self.folder.begin(self.description, text, self.saved_round)
            self.checkpoints.discard_after(self.saved_round or -1)
        self.next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES

    def conclude(self) -> None:
        self.summary = self._summary(self._scores or self._evaluate())
        found = self.checkpoints and details.are_wanted(self.experiment) and self._details
        if self.folder and found:  # all hosts compute them, and the leader writes
            self.folder.write_details(*found)
        if self.folder:
            self.folder.finish(self.summary)

    def result(self) -> Result:
        method, clients = self.experiment.method, self.config.data.clients
        state, programs, infos = self.state, self.programs, self._infos
        stored = self.checkpoints and RunFolder(self.checkpoints.folder.parent)

        def diagnostics() -> list[Record]:
            lines = (records.diagnostics(n, info, clients) for n, info in enumerate(infos, 1))
            return stored.diagnostics if stored else list(lines)

        return Result(
            self.summary,
            self.metrics,
            records.as_tables(self.config.dotted_keys()),
            self.description,
            lambda: (
                method.trainer.model.whole,
                (*method.model_parts(state), programs.global_model(state)),
            ),
            diagnostics,
            lambda: self._details and self._details[0],
        )

    @cached_property
    def _details(self) -> tuple[Record, dict[str, Rows] | None] | None:
        if self.summary["status"] == "diverged":
            return None
        has_global = self.summary["global"] is not None
        with self.watched():
            return details.of(self.experiment, self.programs, self.state, has_global)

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

    @property
    def is_over(self) -> bool:
        diverged = bool(self.metrics and self.metrics[-1].get("diverged"))
        return diverged or self._is_stopped or len(self.metrics) >= self.config.run.rounds

    @property
    def rounds_to_pause(self) -> int:
        config = self.config
        periods = (config.eval.every, config.checkpoint.every, config.run.rounds)
        return min(period - len(self.metrics) % period for period in periods if period)

    def record(self, state: State, results: list[tuple[Info, float]], watch: Watcher) -> None:
        """Take in a burst of rounds: the state after them, and each one's info and seconds."""
        self.state, done, config = state, len(self.metrics), self.config
        for round, (info, seconds) in enumerate(results, done + 1):
            is_due = round % config.eval.every == 0 or round == config.run.rounds
            self._scores = scores = self._evaluate() if is_due else {}
            sent = int(info["bytes_sent"]) if "bytes_sent" in info else None
            line = {"round": round, "seconds": seconds, "bytes_sent": sent}
            if config.clock:
                before = self.metrics[-1]["simulated_seconds"] if self.metrics else 0
                line["simulated_seconds"] = before + float(info[SECONDS])
            line |= scores
            self.metrics.append(line)
            if self.folder:
                self.folder.append(line, records.diagnostics(round, info, config.data.clients))
            elif not self.checkpoints:
                self._infos.append(info)
            watch(line)
        self.last_seconds = max(seconds for _, seconds in results)
        if self._callback and self._scores:  # an evaluation always ends a burst
            self._is_stopped = callbacks.stops(self._callback, line, self.save)

    def _evaluate(self) -> Record:
        with self.watched():
            return evaluation.evaluate(self.experiment, self.programs, self.state)

    def watched(self) -> AbstractContextManager[None]:
        """For work on the devices alone: a slow disk or a paused terminal is no deadlock."""
        is_split = devices.is_one_cpu() and self.experiment.arrays.axis.mesh.size > 1
        return watchdog.watching() if is_split else nullcontext()

    def is_save_due(self) -> bool:
        if every := self.config.checkpoint.every:
            return len(self.metrics) % every == 0
        return bool(devices.largest(time.monotonic() >= self.next_save))

    def save(self) -> None:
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
        status = "done" if len(self.metrics) == self.config.run.rounds else "stopped"
        summary = {
            "format_version": FORMAT_VERSION,
            "status": "diverged" if scores.get("diverged") else status,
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
