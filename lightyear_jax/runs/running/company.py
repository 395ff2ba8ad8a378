"""Runs whose rounds are one program, and which share each call of it where that is faster."""

from collections.abc import Sequence
from typing import Any

from lightyear_jax.config.resolved import Config
from lightyear_jax.runs.placing import compiled, devices
from lightyear_jax.runs.preparing.experiment import Experiment
from lightyear_jax.runs.running import bursts, stopping
from lightyear_jax.runs.running.run import Run, Watcher

_MOST_RUNS = 16
_TRIALS = 2  # a program's first call also loads it
_LEAST_COMPILATIONS = 4  # in the time that is left, for one more to be worth trying


def family(config: Config) -> str | None:
    """What the runs that may share a program have in common, or None if this one runs alone."""
    compute = config.compute
    # Companions change a run's rounding, and `deterministic` promises the same bits.
    is_free = devices.is_accelerator() and not compute.deterministic
    if compute.runs == 1 or not (compute.runs or is_free):
        return None
    keys = config.dotted_keys().items()
    return repr({key: one for key, one in keys if key != "seed" and not isinstance(one, float)})


def room(experiment: Experiment) -> int:
    """How many such runs to hold at once. A shared call copies their data and states."""
    compute, mesh = experiment.config.compute, experiment.arrays.axis.mesh
    budget = devices.byte_budget(compute, list(mesh.devices.flat))
    return max(1, min(compute.runs or _MOST_RUNS, budget // (2 * experiment.footprint.device)))


def finish(runs: Sequence[Run], watch: Watcher) -> None:
    """Take runs of one program to their ends. A stop signal saves them all."""
    with stopping.deferred_signals(any(run.checkpoints for run in runs)) as signals:
        for run in runs:
            if not run.config.run.rounds:
                run.save()
        while runs:
            company = _Company(runs)
            while not any(run.is_over for run in runs):
                company.advance(watch)
                signal = devices.largest(max(signals, default=0))
                for run in runs:
                    if signal or run.is_over or run.is_save_due():
                        run.save()
                if signal:
                    stopping.stop(signal)
            for run in runs:
                if run.is_over:
                    run.conclude()
            runs = [run for run in runs if not run.is_over]
    if signals:
        stopping.stop(signals[0])


class _Company:
    """Unless `compute.runs` decides, it times a few rounds each way, and keeps the faster."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._seconds: dict[bool, list[float]] = {False: [], True: []}
        self._steps: dict[tuple[Run, ...], Any] = {}

    def advance(self, watch: Watcher) -> None:
        runs, is_shared = self._runs, self._shares()
        for group in [tuple(runs)] if is_shared else zip(runs):
            states = tuple(run.state for run in group)
            if group not in self._steps:
                self._steps[group] = compiled.stepper_together([r.programs for r in group], states)
            count = bursts.length(
                min(run.rounds_to_pause for run in group), _seconds_of_a_round(group)
            )
            with group[0].watched():
                states, results = bursts.run(self._steps[group], states, count)
            for place, (run, state) in enumerate(zip(group, states, strict=True)):
                own = [(infos[place], seconds / len(group)) for infos, seconds in results]
                run.record(state, own, watch)
        self._seconds[is_shared].append(_seconds_of_a_round(runs) or 0)

    def _shares(self) -> bool:
        runs, alone, shared = self._runs, self._seconds[False], self._seconds[True]
        if len(runs) == 1 or runs[0].config.compute.runs:
            return len(runs) > 1
        if len(alone) < _TRIALS:
            return False
        if len(shared) >= _TRIALS:
            return min(shared) < min(alone)
        left = min(run.config.run.rounds - len(run.metrics) for run in runs) * min(alone)
        return bool(shared) or left > _LEAST_COMPILATIONS * max(r.compile_seconds for r in runs)


def _seconds_of_a_round(runs: Sequence[Run]) -> float | None:
    times = [run.last_seconds for run in runs]
    return None if None in times else sum(filter(None, times))
