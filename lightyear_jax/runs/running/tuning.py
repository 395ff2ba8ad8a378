"""Timing how many clients an accelerator should work on at once.

Clients side by side make grouped convolutions. Whether those beat ordinary ones in turn depends on
the card, its cuDNN and the layers' sizes, so no compiler can tell.
"""

import functools
from time import perf_counter
from typing import Any

import jax

from lightyear_jax.compute.rows import even_chunk
from lightyear_jax.data.dataset import Subset
from lightyear_jax.runs.placing import devices, placement
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing.experiment import Experiment

_LEAST_ROUNDS = 10  # a shorter run would not win the trials back
_WARM_SECONDS = 5  # beside so long a round, loading its kernels does not count
_TICKS_A_SECOND = 10_000

_found: dict[Any, int] = {}


def fastest_chunk(experiment: Experiment) -> int | None:
    """By the time of the first round at a few values, or None if there is nothing to choose.

    Runs of one shape share the answer, so a sweep asks once and its runs round alike.
    """
    config, method, axis = experiment.config, experiment.method, experiment.arrays.axis
    widest, model = placement.side_by_side(method, axis), method.trainer.model
    # A choice by the clock could differ the next time, and `deterministic` promises the same bits.
    is_free = config.compute.chunk is None and not config.compute.deterministic
    training, others = experiment.heads
    trained = others if others and others is training else model
    is_worth_it = widest > 1 and config.run.rounds >= _LEAST_ROUNDS and trained.anatomy.convolves
    if not (devices.is_accelerator() and is_free and is_worth_it):
        return None
    shape = (model, type(method.algorithm), config.train.batch_size, method.clients, widest, axis)
    if shape not in _found:
        _found[shape] = min(
            _candidates(experiment, widest), key=functools.partial(_ticks, experiment)
        )
    return _found[shape]


def _candidates(experiment: Experiment, widest: int) -> list[int]:
    """All that fit, a few, and one. Each is compiled, so a few must be fewer than train anyway."""
    method, profile = experiment.method, experiment.arrays.profile(Subset.TRAIN)
    clients = -(-method.clients_at_once // experiment.arrays.axis.mesh.size)
    is_cohort = method.clients_at_once < method.clients
    trained = profile.widest(clients, widest, is_cohort) if profile else widest
    few = even_chunk(widest, round(widest**0.5))
    return [widest, few, 1] if 1 < few < trained else [widest, 1]


def _ticks(experiment: Experiment, chunk: int) -> int:
    """The first round's time on the slowest host, so that all hosts choose alike."""
    experiment = experiment.with_chunk(chunk)
    programs = Programs(experiment.method, experiment.federation(), experiment.config.run.seed)

    def timed() -> int:
        state = jax.block_until_ready(programs.init())
        step, started = programs.stepper(state), perf_counter()
        jax.block_until_ready(step(state))
        return devices.largest(round(_TICKS_A_SECOND * (perf_counter() - started)))

    cold = timed()
    return cold if cold > _WARM_SECONDS * _TICKS_A_SECOND else timed()
