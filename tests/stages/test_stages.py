"""A user's stages and attacks, in each kind of round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax import InputError, aggregators, build
from lightyear_jax.config import loading, parsing
from lightyear_jax.stages import Attack, Stage, option
from tests.helpers import (
    TINY,
    assert_close,
    flat,
    run_tiny,
    small_images,
    traced_once,
    without_seconds,
)
from tests.methods.toy import KEY, Toy, rows

PARTS = '''
import jax
import jax.numpy as jnp
from lightyear_jax.stages import Attack, Stage, option

class Delay(Stage):
    """Each sends its previous update, with noise."""
    state_per_client = True
    noise: float = option(1e-4, "its deviation")

    def init(self, key, model):
        return model["params"]

    def apply(self, key, state, messages, context):
        draws = jax.vmap(jax.random.normal)(messages.keys(key))
        late = messages.with_updates(state).map_vectors(lambda u: u + self.noise * draws[:, None])
        return late, messages.updates

class Count(Stage):
    def init(self, key, model):
        return {"rounds": 0, "key": key}

    def apply(self, key, state, messages, context):
        gain = 1 + state["rounds"] * jax.random.uniform(state["key"])
        return messages.map_vectors(lambda u: gain * u), state | {"rounds": state["rounds"] + 1}

class Broken(Attack):
    def forge(self, attacker):
        return attacker.modl
'''


class Scale(Stage):
    factor: float = option(0.5, "on each update")

    def apply(self, key, state, messages, context):
        return messages.map_vectors(lambda updates: self.factor * updates), state

    def message_bytes(self, before, model):
        return before // 2


class Mute(Stage):
    """Client 1 is never heard, and nobody is in round 1."""

    def apply(self, key, state, messages, context):
        present = messages.present & (messages.senders != 1) & (context.round != 1)
        garbled = messages.map_vectors(lambda u: jnp.where(present[:, None], u, jnp.nan))
        return garbled.replace(present=present), state


class Mix(Stage):
    place = "pre_aggregate"

    def apply(self, key, state, messages, context):
        return messages.map_vectors(lambda updates: aggregators.nnm(updates, 1)), state


class Shift(Attack):
    def observe(self, messages, honest):
        return honest.sum()

    def forge(self, attacker):
        return jax.tree.map(lambda leaf: leaf + attacker.observed, attacker.start)


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    return tmp_path / "parts.py"


def test_a_stage_changes_what_peers_hear_but_not_what_they_keep():
    toy = Toy("dfedavg", {"stages.half.name": Scale})
    start, after = toy.trained(0)
    sent = start + 0.5 * (after - start)
    assert_close(toy.models(1), (sent.sum(0) - sent + after) / 5, 1e-5)
    assert int(toy.infos[0]["bytes_sent"]) == 20 * 51 * 2


def test_stages_act_by_their_place_and_a_server_counts_only_uploads():
    stages = {"stages.mix.name": Mix(), "stages.half.name": Scale()}
    toy = Toy("fedavg", stages | {"attack.name": Shift(), "attack.clients": [2]})
    start, after = toy.trained(0)
    updates = 0.5 * np.where(np.arange(5)[:, None] == 2, 4, after - start)
    step = toy.sizes / toy.sizes.sum() @ np.asarray(aggregators.nnm(updates, 1))
    assert_close(toy.models(1)[0], start[0] + step, 1e-5)
    assert int(toy.infos[0]["bytes_sent"]) == 5 * 51 * (4 + 2)


def test_ntk_dfl_passes_its_weights_through_the_stages():
    settings = {"method.weighting": "uniform", "method.steps": [5]}
    toy = Toy("ntk_dfl", settings | {"topology.name": "line", "stages.half.name": Scale}, {})
    starts = [rows(state.per_client["start"]) for state in toy.states]
    own = toy.models(1)
    sent = starts[1] + 0.5 * (own - starts[1])
    assert_close(starts[2][0], (own[0] + sent[1]) / 2, 1e-6)
    assert np.abs(own - sent).max() > 1e-4


def test_a_server_renormalises_over_those_present_and_an_empty_round_changes_nothing():
    toy = Toy("fedavgm", {"stages.mute.name": Mute, "method.weighting": "uniform"})
    _, after = toy.trained(0)
    assert_close(toy.models(1)[0], np.delete(after, 1, 0).mean(0), 1e-5)
    assert_close(toy.states[2].shared, toy.states[1].shared, 0)
    assert [int(info["bytes_sent"]) // (4 * 51) for info in toy.infos] == [9, 5, 9]


def test_afa_does_not_hold_absence_against_a_client():
    assert not Toy("afa", {"stages.mute.name": Mute}).states[-1].shared["memory"][:, 1].any()


def test_peers_do_not_hear_the_absent():
    toy = Toy("dfedavg", {"stages.mute.name": Mute})
    _, after = toy.trained(0)
    assert_close(toy.models(1)[:2], [np.delete(after, 1, 0).mean(0), after.mean(0)], 1e-5)
    assert_close(toy.models(2), toy.trained(1)[1], 1e-5)
    assert [int(info["bytes_sent"]) // (4 * 51) for info in toy.infos] == [16, 0, 16]


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "method", [{"name": "dfedavg"}, {"name": "fedavg", "clients_per_round": 3}], ids=str
)
def test_states_resume_and_devices_change_only_rounding(parts, tmp_path, method):
    settings = {"method": method, "train.optimizer": "sgd", "train.lr": 0.05}
    settings |= {"stages.late.name": f"{parts}:Delay", "stages.gain.name": f"{parts}:Count"}
    whole = run_tiny(settings)
    run_tiny(settings | {"rounds": 2}, tmp_path / "a")
    resumed = run_tiny(settings, tmp_path / "a")
    assert without_seconds(resumed.metrics) == without_seconds(whole.metrics)
    assert_close(resumed.models, whole.models, 0)
    run_tiny(settings | {"rounds": 1}, tmp_path / "b")
    moved = run_tiny(settings | {"compute.devices": 2}, tmp_path / "b")
    assert_close(moved.models, whole.models, 1e-5)


def test_a_sampled_clients_state_is_its_own(parts):
    settings = {"stages.late.name": f"{parts}:Delay", "method.clients_per_round": 2}
    toy = Toy("fedavg", settings | {"stages.late.noise": 0})
    start, after = toy.trained(0)
    sampled = np.isin(np.arange(5), toy.infos[0]["cohort"])
    kept = toy.states[1].per_client["stages.late"]
    found = [flat(jax.tree.map(lambda leaf, k=k: leaf[k], kept)) for k in range(5)]
    assert_close(found, sampled[:, None] * (after - start), 1e-5)
    assert_close(toy.models(1), start, 0)


def test_a_stage_without_a_state_is_absent_from_it_and_a_float_compiles_nothing():
    def structure(**objects):
        method, federation = build(TINY, data=small_images(), **objects)
        return jax.tree.structure(jax.eval_shape(method.init, KEY, federation))

    assert structure(stages=[Scale()], attack=None) == structure()
    with traced_once():
        a, b = (run_tiny({"method.name": "fedavg"}, stages=[Scale(f)]).models for f in (0.5, 0.25))
    assert (flat(a) != flat(b)).any()


def test_options_and_order_are_part_of_the_identity(parts):
    def digest(*labels, **more):
        stages = {f"stages.{label}.name": f"{parts}:{label}" for label in labels}
        return loading.load(parsing.load(stages | more, data=small_images())).digest

    noisy = digest("Delay", **{"stages.Delay.noise": 1})
    assert (
        len({digest(), digest("Delay"), noisy, digest("Delay", "Count"), digest("Count", "Delay")})
        == 5
    )


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("name", "attack", "more"),
    [
        ("oracle", "sign_flip", {}),
        ("fedavg", "label_flip", {"compute.path": "accelerator"}),
        ("ntk_fl", "label_flip", {"method.steps": [5]}),
    ],
)
def test_nobody_attacks_before_the_start(name, attack, more):
    settings = more | {"attack.name": attack, "attack.clients": [0, 3]}
    toy = Toy(name, settings | {"attack.start": 3}, {})
    never = toy.federation.replace(attack_start=toy.federation.attack_start + 9)
    always = toy.federation.replace(attack_start=toy.federation.attack_start - 2)
    clean = Toy(name, more, {})
    assert_close(toy.models(2), clean.models(2), 1e-6)
    assert_close(toy.stepped(2, never), clean.states[3], 1e-6)
    assert_close(toy.stepped(2, always), toy.states[3], 0)
    assert np.abs(toy.models(3) - clean.models(3)).max() > 1e-5


class Reshape(Stage):
    def apply(self, key, state, messages, context):
        return messages


class Partial(Attack):
    def forge(self, attacker):
        return attacker.model["params"]


class Stateless(Stage):
    def apply(self, key, state, messages, context):
        return messages, 1.0


class Averaged(Stage):
    def apply(self, key, state, messages, context):
        return messages.map_vectors(lambda updates: updates.mean(0)), state


class TwoArguments(Attack):
    def forge(self, key, own):
        return own


class NoLabels(Attack):
    def poison(self, x, y, classes):
        return x


class Misspelt(Attack):
    def froge(self, attacker):
        return attacker.start


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages.a.name": Mix}, r"\[stages.a\] Mix has no meaning here: peers have no server"),
        ({"stages.a.name": Scale, "method.name": "ntk_fl"}, "Scale has no meaning here: ntk_fl"),
        (
            {"stages.a.name": Scale, "method": {"name": "dpsgd", "form": "original"}},
            "before it trains",
        ),
        ({"stages.a.name": Reshape}, r"must return \(messages, state\)"),
        ({"stages.a.name": Stateless}, "like the one that init gives"),
        ({"stages.a.name": Averaged}, r"returns \[n, parameters\]"),
        ({"attack": {"name": TwoArguments, "clients": 1}}, r"forge must take \(self, attacker\)"),
        ({"attack": {"name": NoLabels, "clients": 1}}, r"poison must return \(x, y\)"),
        ({"stages.a.name": Shift}, "Give it as attack.name"),
        ({"stages.a.name": Scale, "stages.a.facter": 2}, "Did you mean stages.a.factor"),
        ({"stages.a.name": Scale(), "stages.a.factor": 2}, "already built"),
        ({"stages.a.factor": 2}, "stages.a.name has no default"),
        ({"stages.a.name": "clip"}, "file.py:factory"),
        ({"stages.name": "parts.py:Delay"}, "a table with a one-word label"),
        ({"attack": {"name": Partial, "clients": 1}}, "must return the shape of attacker.model"),
        ({"attack": {"name": Misspelt, "clients": 1}}, "defines forge, tailor or poison"),
        ({"attack": {"name": "parts.py:Broken", "clients": 1}}, r"parts.py:\d+: AttributeError"),
        ({"attack": {"name": "label_flip", "negative_variance": True}}, "Unknown key"),
    ],
)
def test_refusals(parts, monkeypatch, settings, message):
    monkeypatch.chdir(parts.parent)
    with pytest.raises(InputError, match=message):
        run_tiny({"method.name": "dfedavg"} | settings if "method" not in settings else settings)
