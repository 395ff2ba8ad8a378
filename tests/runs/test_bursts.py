"""Rounds between evaluations are sent without waiting, and each still gets its own time."""

import threading
from types import SimpleNamespace

import pytest

from lightyear_jax.runs.running import bursts
from tests.helpers import flat, read_lines, run_tiny, without_seconds


def test_each_round_is_timed_from_the_end_of_the_one_before(monkeypatch):
    clock, all_sent = [0], threading.Event()

    def step(state):
        if state == 2:
            all_sent.set()
        return state + 1, [5, 1, 3][state]

    def wait(result):
        assert all_sent.wait(60), "a round was waited for before the next was sent"
        clock[0] += result if isinstance(result, int) else result[1]

    monkeypatch.setattr(bursts, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(bursts.jax, "block_until_ready", wait)
    state, results = bursts.run(step, 0, 3)
    assert state == 3
    assert results[:2] == [(5, 5), (1, 1)]


@pytest.mark.parametrize(
    ("wanted", "seconds", "length"), [(9, None, 1), (9, 0.01, 9), (9, 0.5, 4), (9, 60, 1)]
)
def test_a_burst_is_short_enough_to_stop_after(wanted, seconds, length):
    assert bursts.length(wanted, seconds) == length


def test_bursts_end_at_evaluations_and_checkpoints_and_change_nothing(monkeypatch, tmp_path):
    settings, lengths, run = {"rounds": 11, "eval.every": 6, "checkpoint.every": 4}, [], bursts.run
    monkeypatch.setattr(bursts, "_MOST_SECONDS", 1e9)
    monkeypatch.setattr(bursts, "run", lambda *given: lengths.append(given[2]) or run(*given))
    together = run_tiny(settings, tmp_path / "together")
    assert lengths == [1, 3, 2, 2, 3]
    assert all(line["seconds"] > 0 for line in together.metrics)
    monkeypatch.setattr(bursts, "_MOST_ROUNDS", 1)
    apart = run_tiny(settings, tmp_path / "apart")
    assert without_seconds(together.metrics) == without_seconds(apart.metrics)
    assert (flat(together.models) == flat(apart.models)).all()
    logs = (read_lines(tmp_path / name / "diagnostics.jsonl") for name in ("together", "apart"))
    assert next(logs) == next(logs)
    assert (together.summary["device"], together.summary["devices"]) == ("cpu", 1)
