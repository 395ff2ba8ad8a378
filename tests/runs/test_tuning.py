"""Choosing `compute.chunk` by the clock, with a clock of the tests' own."""

import json

import pytest

from lightyear_jax.runs.placing import compiled, devices
from lightyear_jax.runs.running import tuning
from tests.helpers import NormalisedCNN, assert_close, run_tiny

SETTINGS = {"method.name": "dfedavg", "compute.path": "accelerator", "rounds": 2}
SETTINGS |= {"train.optimizer": "sgd", "train.lr": 0.05, "data.clients": 4}


class Card:
    """Each round that is sent takes the seconds of its chunk, and a program's first takes more."""

    def __init__(self):
        self.seconds, self.now, self.rounds = {4: 0.3, 2: 0.1, 1: 0.2}, 0, []

    def spend(self, chunk):
        self.now += self.seconds[chunk] + 2 * (chunk == 2 and chunk not in self.rounds)
        self.rounds.append(chunk)


@pytest.fixture
def card(monkeypatch):
    card, stepper = Card(), compiled.Programs.stepper

    def timed_stepper(programs, state):
        step = stepper(programs, state)
        return lambda state: card.spend(programs.federation.axis.chunk) or step(state)

    monkeypatch.setattr(compiled.Programs, "stepper", timed_stepper)
    monkeypatch.setattr(devices, "is_accelerator", lambda: True)
    monkeypatch.setattr(tuning, "perf_counter", lambda: card.now)
    monkeypatch.setattr(tuning, "_LEAST_ROUNDS", 2)
    monkeypatch.setattr(tuning, "_found", {})
    return card


@pytest.mark.end_to_end
def test_the_fastest_is_kept_and_a_resumed_run_takes_it_untimed(card, tmp_path):
    run_tiny(SETTINGS, tmp_path, model=NormalisedCNN)
    assert card.rounds == [4, 4, 2, 2, 1, 1, 2, 2]
    assert json.loads((tmp_path / "run.json").read_text())["chunk"] == 2

    card.seconds[2], card.rounds = 9, []
    tuning._found.clear()
    resumed = run_tiny(SETTINGS | {"rounds": 3}, tmp_path, model=NormalisedCNN)
    assert card.rounds == [2]
    unbroken = run_tiny(SETTINGS | {"rounds": 3, "compute.chunk": 2}, model=NormalisedCNN)
    assert_close(resumed.models, unbroken.models, 0)

    card.rounds = []
    run_tiny(SETTINGS | {"rounds": 4, "compute.chunk": 1}, tmp_path, model=NormalisedCNN)
    assert card.rounds == [1]


@pytest.mark.end_to_end
def test_long_rounds_are_timed_once_and_other_seeds_share_the_answer(card):
    card.seconds = {4: 30, 2: 20, 1: 10}
    for seed in (0, 1):
        run_tiny(SETTINGS | {"seed": seed}, model=NormalisedCNN)
    assert card.rounds == [4, 2, 1, 1, 1, 1, 1]


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({}, None),
        ({"rounds": 1}, NormalisedCNN),
        ({"compute.chunk": 4}, NormalisedCNN),
        ({"compute.deterministic": True}, NormalisedCNN),
    ],
    ids=["no convolutions", "short", "chosen", "deterministic"],
)
def test_nothing_is_timed(card, settings, model):
    result = run_tiny(SETTINGS | settings, **({"model": model} if model else {}))
    assert card.rounds == [4] * len(result.metrics)
