"""Client-level differential privacy."""

import jax
import numpy as np
import pytest
from scipy import stats

from lightyear_jax import InputError, build
from lightyear_jax.config import loading, parsing
from lightyear_jax.core import accounting
from lightyear_jax.methods.rounds import private_mean, sampling
from tests.helpers import (
    TINY,
    NormalisedCNN,
    assert_close,
    flat,
    read_lines,
    run_tiny,
    small_images,
)
from tests.methods.toy import KEY, Toy
from tests.stages.test_stages import Scale

CLIP = 0.35
QUIET = {"privacy.clip": CLIP, "privacy.noise": 0}
NOISY = {"method.name": "fedavg", "privacy.clip": CLIP, "privacy.noise": 1}


def clipped(updates):
    return updates * np.minimum(1, CLIP / np.linalg.norm(updates, axis=1, keepdims=True))


def planned(settings, **objects):
    base = {key: value for key, value in TINY.items() if key.split(".")[0] not in objects}
    return build(base | settings, data=small_images(), **objects)[0]


def test_the_sum_of_clipped_updates_is_divided_by_the_expected_count():
    toy = Toy("fedavgm", QUIET | {"method.clients_per_round": 3, "network.dropout": 0.2})
    velocity, counts = 0, set()
    for round, info in enumerate(toy.infos):
        start, after = toy.trained(round)
        present = np.asarray(info["present"])
        velocity = 0.9 * velocity + present @ clipped(after - start) / (3 * 0.8)
        assert_close(toy.models(round + 1)[0], start[0] + velocity, 1e-5)
        assert toy.sent(round) == 2 * present.sum() * 4 * 51
        counts.add(present.sum())
    norms = np.linalg.norm(np.subtract(*toy.trained(0)), axis=1)
    assert len(counts) > 1
    assert norms.min() < CLIP < norms.max()


def test_noise_has_its_deviation_even_in_an_empty_round():
    settings = NOISY | {"privacy.noise": 3, "model.hidden": 400, "network.link_loss": 0.999}
    first, second = (flat(run_tiny(settings | {"rounds": n}).global_model) for n in (1, 2))
    noise = (second - first) / (3 * CLIP / (5 * 0.001))
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert abs(np.corrcoef(noise, first)[0, 1]) < 0.03


@pytest.mark.parametrize(
    "settings",
    [
        {"attack": {"name": "noise", "clients": [0, 1, 2, 3], "scale": 100}},
        {"attack": {"name": "nan", "clients": [0]}},
        {"compression": {"name": "qsgd", "bits": 1, "error_feedback": False}},
    ],
    ids=["an attacker", "a broken client", "compression"],
)
def test_no_message_moves_the_sum_by_more_than_the_clip(settings):
    toy, alone = Toy("fedavg", QUIET | settings | {"network.dropout": 0.6}), 0
    for round, info in enumerate(toy.infos):
        total = (toy.models(round + 1) - toy.models(round))[0] * 5 * 0.4
        assert np.linalg.norm(total) <= info["present"].sum() * CLIP * 1.0001
        alone += np.linalg.norm(total) > 0.9 * CLIP
    assert alone


def test_clients_join_independently_and_spread_over_the_slots():
    def of_round(round):
        sample = sampling.poisson(KEY, round, 400, 20, 72)
        return sample.ids, sample.joined

    ids, present = map(np.asarray, jax.vmap(of_round)(np.arange(3000)))
    counts = present.sum(1)
    assert (counts.mean(), counts.var()) == pytest.approx((20, 19), rel=0.08)
    assert stats.chisquare(np.bincount(ids[present], minlength=400)).pvalue > 0.01
    assert all(len(set(row[on])) == on.sum() for row, on in zip(ids, present, strict=True))
    assert np.abs(present[:, :36].sum(1) - present[:, 36:].sum(1)).max() <= 3


@pytest.mark.end_to_end
def test_a_large_population_has_room_for_its_volunteers(tmp_path):
    settings = {"data.clients": 100, "data.samples_per_client": 8, "method.clients_per_round": 2}
    settings |= NOISY | {"compression.name": "top_k", "model.personal": "head"}
    slots = planned(settings).clients_at_once
    assert stats.binom.sf(slots, 100, 0.02) < 1e-18 < stats.binom.sf(slots - 1, 100, 0.02)
    result = run_tiny(settings, tmp_path)
    records = read_lines(tmp_path / "diagnostics.jsonl")
    assert all(record["weights"] == [0.5] * len(record["cohort"]) for record in records)
    heads = result.models["params"]["head"]["bias"]
    assert set(np.flatnonzero(np.any(heads, 1))) == {id for one in records for id in one["cohort"]}
    assert_close(run_tiny(settings | {"compute.devices": 3}).models, result.models, 1e-5)


@pytest.mark.end_to_end
def test_a_smaller_room_for_the_usual_round_changes_nothing(monkeypatch):
    settings = {"data.clients": 40, "data.samples_per_client": 8, "method.clients_per_round": 2}
    settings |= NOISY | {"compression.name": "top_k", "compute.devices": 2, "rounds": 8}
    wanted = run_tiny(settings)
    monkeypatch.setattr(private_mean, "_LEAST_SPARED", 0)
    monkeypatch.setattr(private_mean, "_CROWDED", 0.5)
    assert planned(settings).privacy.usual_slots == 2
    sent = [line["bytes_sent"] for line in wanted.metrics]
    assert max(sent) > 2 * min(filter(None, sent))  # so some rounds are crowded
    found = run_tiny(settings)
    assert [line["bytes_sent"] for line in found.metrics] == sent
    assert_close(found.global_model, wanted.global_model, 1e-5)


def test_epsilon_is_the_published_one_and_bounds_the_gaussians_exact_loss():
    assert accounting.epsilon_of(1.0, 0.01, 1000, 1e-5) == pytest.approx(2.1014, abs=1e-4)
    epsilon, mu = accounting.epsilon_of(4.0, 1.0, 16, 1e-5), np.sqrt(16) / 4

    def delta(e):
        return stats.norm.cdf(mu / 2 - e / mu) - np.exp(e) * stats.norm.cdf(-mu / 2 - e / mu)

    assert delta(epsilon) < 1e-5 < delta(0.85 * epsilon)


def test_the_summary_accounts_for_the_sampling_and_the_rounds_that_were_run(tmp_path):
    network = {"network": {"dropout": 0.5, "link_loss": 0.2}, "method.clients_per_round": 2}
    for rounds in (2, 3):
        summary = run_tiny(NOISY | network | {"rounds": rounds}, tmp_path).summary
        assert summary["sampling_rate"] == pytest.approx(0.4 * 0.5 * 0.8)
        assert summary["epsilon"] == pytest.approx(accounting.epsilon_of(1, 0.16, rounds, 1e-5))


def test_a_target_is_met_closely_and_fixes_the_length_of_the_run():
    settings = {"method.name": "fedadam", "privacy": {"clip": 1, "epsilon": 2, "delta": 1e-6}}
    spent = planned(settings).privacy.spent(3)
    assert 1.999 < spent["epsilon"] <= 2
    assert spent["epsilon"] == accounting.epsilon_of(spent["noise"], 1, 3, 1e-6)
    configs = (parsing.load(settings | {"rounds": n}, data=small_images()) for n in (3, 4))
    assert len({loading.load(config).digest for config in configs}) == 2


@pytest.mark.parametrize(
    ("settings", "objects", "reason"),
    [
        *(
            ({"method.name": name}, {}, "plain mean")
            for name in ("median", "fedvg", "scaffold", "feddyn", "elastic")
        ),
        ({"defence.before": "nnm"}, {}, r"\[defence\]"),
        ({}, {"stages": [Scale()]}, r"\[stages.0\]"),
        ({"attack": {"name": "ipm", "clients": 1}}, {}, "read other clients"),
        ({}, {"model": NormalisedCNN()}, "batch_stats are sent unclipped"),
    ],
    ids=str,
)
def test_no_epsilon_is_stated_beyond_the_analysis(settings, objects, reason):
    with pytest.warns(UserWarning, match=f"states no epsilon.*{reason}"):
        privacy = planned(NOISY | settings, **objects).privacy
    assert privacy.spent(3)["epsilon"] is None
    assert privacy.gap
    with pytest.raises(InputError, match=f"privacy.epsilon cannot be met.*{reason}"):
        planned(NOISY | settings | {"privacy.noise": None, "privacy.epsilon": 3}, **objects)


def test_what_stays_with_the_clients_is_covered_but_their_mean_is_not_scored():
    result = run_tiny(NOISY | {"method.batch_stats": "local"}, model=NormalisedCNN())
    assert result.summary["epsilon"] > 0
    assert result.summary["global"] is None
    assert "epsilon does not cover" in result.summary["null_reasons"]["global"]


def test_a_robust_rule_gets_clipped_updates():
    toy = Toy("median", QUIET)
    start, after = toy.trained(0)
    assert_close(toy.models(1)[0], start[0] + np.median(clipped(after - start), axis=0), 1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method.name": "lightyear"}, r"\[privacy\] has no meaning here: peers"),
        ({"method.name": "ntk_fl"}, r"\[privacy\] has no meaning"),
        ({"privacy.clip": None}, "Set privacy.clip"),
        ({"privacy.noise": None}, "protects nobody"),
        ({"privacy.epsilon": 1}, "Keep one"),
        ({"network.dropout": 1}, "No client is ever heard"),
    ],
    ids=str,
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        planned(NOISY | settings)


def test_the_commands_state_epsilon(lightyear, tmp_path):
    words = [f"{key}={value}" for key, value in (TINY | NOISY).items()]
    stated = f"epsilon {accounting.epsilon_of(1, 1, 3, 1e-5):.3g} at delta 1e-05, from noise 1."
    assert stated in lightyear("check", *words)[1]
    assert stated in lightyear("run", *words, "--out", tmp_path)[1]
