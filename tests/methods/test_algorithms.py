"""A user's algorithm gets the run's settings from the steps, and the docs' examples show it."""

import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax import InputError, build, load
from lightyear_jax.methods import (
    Algorithm,
    Needs,
    PeerRule,
    ServerRule,
    State,
    Trained,
    option,
    trees,
)
from tests.helpers import (
    EXAMPLES,
    TINY,
    assert_close,
    read_lines,
    run_tiny,
    small_images,
)
from tests.methods.toy import CLIENTS, ROUNDS, Toy, loss, rows
from tests.programs import KEY

IFCA, REPUTATION, DISTILLATION = (
    f"{EXAMPLES / name.lower()}.py:{name}" for name in ("Ifca", "Reputation", "Distillation")
)
LOSSY = {"network.dropout": 0.2, "network.link_loss": 0.2}
PUBLIC_SCALE = {"data.mean": 0.5, "data.std": 1.0}
PRIVATE = {"privacy.clip": 0.1, "privacy.noise": 0.5, **PUBLIC_SCALE}


def attack(name, **options):
    return {"attack": {"name": name, "clients": 1, **options}}


class Averaging(Algorithm):
    cohort: int | None = option(None, "clients a round")

    @property
    def needs(self):
        return Needs(cohort=self.cohort, fixed_sum=True)

    def first_state(self, start):
        return State(0, {}, {"model": start.model()})

    def run_round(self, round):
        model = round.shared["model"]
        cohort = round.send(round.train(common=model))
        return round.finish(shared={"model": round.average(cohort, model)})


class Gossip(Algorithm):
    needs = Needs(links="graph", weighting="uniform")

    def first_state(self, start):
        return State(0, {"model": start.models()}, {})

    def run_round(self, round):
        inbox = round.send(round.train())
        return round.finish({"model": inbox.mix(inbox.weights())})


def assert_same(own, built_in):
    assert_close(own.models(), built_in.models(), 1e-5)
    assert [own.sent(t) for t in range(ROUNDS)] == [built_in.sent(t) for t in range(ROUNDS)]


@pytest.mark.parametrize(
    "settings",
    [
        LOSSY | attack("label_flip") | {"compression.name": "top_k", "compression.share": 0.3},
        attack("optimal_ipm", tries=3) | {"server.momentum": 0.5, "defence.before": "nnm"},
        LOSSY | PRIVATE | {"server.optimizer": "adam", "server.lr": 0.01},
    ],
    ids=["lossy", "tailored", "private"],
)
def test_a_servers_steps_apply_every_setting_as_fedavg_does(settings):
    own = Toy(Averaging, settings | {"method.cohort": 4})
    assert_same(own, Toy("fedavg", settings | {"method.clients_per_round": 4}))
    assert own.method.states_epsilon == ("privacy.clip" in settings)


@pytest.mark.parametrize(
    "settings",
    [LOSSY | attack("ipm") | {"compression.name": "qsgd"}, attack("dissensus")],
    ids=["lossy", "tailored"],
)
def test_a_peers_steps_apply_every_setting_as_dfedavg_does(settings):
    assert_same(Toy(Gossip, settings), Toy("dfedavg", settings))


class MixFirst(Gossip):
    def run_round(self, round):
        inbox = round.send(Trained(round.own["model"], round.own["model"]))
        round.train(models=inbox.mix(inbox.weights()))
        return round.finish()


def test_clients_train_from_the_models_given_and_the_absent_keep_their_own():
    toy = Toy(MixFirst, {"network.dropout": 0.3})
    assert not all(info["present"].all() for info in toy.infos)
    for t, info in enumerate(toy.infos):
        before, present = toy.models(t), np.asarray(info["present"])
        trained = [toy.sgd(before[present].mean(0), k) for k in range(CLIENTS)]
        assert_close(toy.models(t + 1), np.where(present[:, None], trained, before), 1e-5)


class Withholding(Averaging):
    def run_round(self, round):
        trained = round.train(common=round.shared["model"])
        cohort = round.send(trained.replace(model=trained.start))
        model, moves = round.average(cohort, round.shared["model"]), trees.as_matrix(cohort.updates)
        return round.finish(shared={"model": model}, info={"moved": moves.any(1)})


def test_honest_clients_send_what_the_method_gives_beside_a_poisoner():
    toy = Toy(Withholding, attack("label_flip", clients=[1]))
    assert toy.infos[0]["moved"].tolist() == [False, True, False, False, False]


class PlainMean(ServerRule):
    @property
    def needs(self):
        return super().needs.but(fixed_sum=True)

    def weigh(self, cohort):
        return cohort.by_size(cohort.finite)


def test_a_plain_mean_of_ones_own_states_an_epsilon():
    settings = {"privacy.clip": 0.1, "privacy.epsilon": 8.0, "method.clients_per_round": 3}
    settings |= PUBLIC_SCALE
    own, built_in = Toy(PlainMean, settings), Toy("fedavg", settings)
    assert own.method.privacy.spent(ROUNDS)["epsilon"] == pytest.approx(8, rel=1e-3)
    assert_same(own, built_in)


@pytest.mark.parametrize(
    ("preset", "spelled_out"),
    [
        (("fedprox", {"method.mu": 0.3}), ("fedavg", {"train.proximal": 0.3})),
        (("fedavgm", {"method.momentum": 0.7}), ("fedavg", {"server.momentum": 0.7})),
        (("multi_krum", {}), ("krum", {"method.keep": 4})),
        (
            ("dfedavg", {"method.bits": 3}),
            ("dfedavg", {"compression.name": "levels", "compression.bits": 3}),
        ),
    ],
    ids=lambda case: case[0],
)
def test_a_papers_name_is_a_preset(preset, spelled_out):
    assert_same(Toy(*preset), Toy(*spelled_out))


class Sparse(Gossip):
    needs = Gossip.needs.but(presets={"compression.name": "top_k", "compression.share": 0.3})


def test_a_preset_of_ones_own_is_the_table_that_it_names():
    assert_same(Toy(Sparse), Toy("dfedavg", Sparse.needs.presets))


def test_ifca_is_its_definition():
    toy = Toy(IFCA, {"method.clusters": 3})
    for t in range(ROUNDS):
        before, after = (trees.as_matrix(s.shared["models"]) for s in toy.states[t : t + 2])
        before = np.array(before, float)
        chosen = np.array([np.argmin([loss(m, *own) for m in before]) for own in toy.train])
        np.testing.assert_array_equal(toy.infos[t]["cluster"], chosen)
        trained = np.array([toy.sgd(before[k], client) for client, k in enumerate(chosen)])
        for k in range(3):
            sizes = toy.sizes * (chosen == k)
            assert_close(
                after[k], sizes @ trained / sizes.sum() if sizes.any() else before[k], 1e-5
            )
        assert_close(toy.models(t + 1), np.asarray(after)[chosen], 0)
        assert toy.sent(t) == CLIENTS * (3 + 1) * 4 * 51
    assert len(set(chosen)) > 1


def test_each_of_ifcas_models_gets_the_noise_of_the_analysis():
    settings = PRIVATE | {"method.clusters": 8, "train.lr": 0.0}
    before, after = (state.shared["models"] for state in Toy(IFCA, settings).states[:2])
    moves = np.asarray(trees.as_matrix(trees.subtract(after, before)))
    assert moves.std() == pytest.approx(0.5 * 0.1 / CLIENTS, rel=0.1)
    assert np.abs(np.corrcoef(moves) - np.eye(8)).max() < 0.5


def test_a_reputation_follows_its_neighbour_on_a_changing_graph():
    settings = attack("nan", clients=[2]) | {"topology.name": "ring", "topology.dynamic": True}
    toy, meetings = Toy(REPUTATION, settings), np.zeros(CLIENTS)
    for t in range(ROUNDS):
        meetings += [2 in toy.neighbours(t, client) for client in range(CLIENTS)]
        np.testing.assert_allclose(toy.infos[t]["reputation"][:, 2], 0.5 * 0.7**meetings, 1e-6)
    assert len(set(meetings)) > 2
    assert np.isfinite(toy.models()).all()
    assert toy.infos[-1]["reputation"].max() > 0.5


def test_distillation_sends_predictions_between_models_of_unequal_width():
    toy = Toy(DISTILLATION, {"method.images": 7, "method.widths": [1.0, 0.5]})
    assert toy.sent(0) == CLIENTS * (CLIENTS - 1) * 7 * 3 * 4
    models = toy.method.client_models(toy.states[-1])
    assert np.any(models["params"]["Dense_0"]["kernel"], 1).sum(1).tolist() == [6, 3, 6, 3, 6]
    images, _ = toy.federation.shared_validation.batch(slice(7))
    logits = jax.vmap(toy.method.trainer.model.logits, (0, None))(models, images)
    targets = toy.states[-1].per_client["memory"]["targets"]
    assert_close(targets[0], jax.nn.softmax(jax.nn.log_softmax(logits).mean(0)), 1e-5)
    alone = Toy(
        DISTILLATION, {"method.images": 7, "method.widths": [1.0, 0.5], "method.strength": 0}
    )
    assert np.abs(rows(models) - alone.models()).max() > 1e-3


ROUGH = LOSSY | attack("sign_flip") | {"compression.name": "top_k", "compression.share": 0.5}


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("name", "settings", "recorded"),
    [
        (IFCA, ROUGH | PRIVATE | {"method.clients_per_round": 3}, "cluster"),
        (REPUTATION, ROUGH, "reputation"),
        (DISTILLATION, ROUGH, "absent"),
        (DISTILLATION, attack("optimal_alie", tries=2), None),
        *(
            pytest.param(name, settings, None, marks=pytest.mark.slow)
            for name in (IFCA, REPUTATION, DISTILLATION)
            for settings in (attack("adaptive", steps=1), attack("random"), attack("backdoor"))
        ),
    ],
)
def test_an_example_resumes_on_other_devices_and_loads(tmp_path, name, settings, recorded):
    settings = settings | {"method.name": name}
    whole = run_tiny(settings)
    run_tiny(settings | {"rounds": 1}, tmp_path)
    resumed = run_tiny(settings | {"compute.devices": 2}, tmp_path)
    assert_close(resumed.models, whole.models, 2e-3)
    assert_close(load(tmp_path).models, resumed.models, 0)
    assert [line["bytes_sent"] for line in resumed.metrics] == [
        line["bytes_sent"] for line in whole.metrics
    ]
    assert ("epsilon" in whole.summary) == ("privacy.clip" in settings)
    if recorded:
        assert all(recorded in line for line in read_lines(tmp_path / "diagnostics.jsonl"))


@pytest.mark.end_to_end
def test_the_learned_rate_lowers_the_loss(capsys):
    runpy.run_path(str(EXAMPLES / "learned_rate.py"))
    steps = np.array(re.findall(r"= (\S+): validation loss (\S+)", capsys.readouterr().out), float)
    assert steps[-1, 0] > 1.5 * steps[0, 0]
    assert steps[-1, 1] < 0.9 * steps[0, 1]


def test_the_examples_are_short():
    assert max(len(file.read_text().splitlines()) for file in EXAMPLES.glob("*.py")) <= 60


class Silent(Averaging):
    def run_round(self, round):
        return round.finish(
            shared={"model": trees.take(round.train(common=round.shared["model"]).model, 0)}
        )


class Peeking(Averaging):
    def run_round(self, round):
        model = round.shared["model"]
        step = trees.take(round.send(round.train(common=model)).updates, 0)
        return round.finish(shared={"model": round.update(model, step)})


class Twice(Averaging):
    def run_round(self, round):
        model = round.shared["model"]
        cohort = round.send(round.train(common=model))
        return round.finish(shared={"model": round.average(cohort, round.average(cohort, model))})


class Forgetful(Gossip):
    def run_round(self, round):
        return round.finish({"velocity": round.ids})


class Clashing(Averaging):
    def first_state(self, start):
        return super().first_state(start).updated(shared={"optimizer": 0})


class Asking(Algorithm):
    def needs(self):
        return Needs()


class Summarising(PeerRule):
    def run_round(self, round):
        return round.finish(info={"counts": jnp.zeros(3)})


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (Silent, attack("noise"), r"\[attack\] Noise acts in the step send"),
        (Silent, {"server.lr": 2.0}, r"\[server\] acts in the step average"),
        (MixFirst, attack("label_flip"), r"\[attack\] acts in the step train before send"),
        (Forgetful, {"compression.name": "qsgd"}, r"\[compression\] .*acts in the step send"),
        (Peeking, PRIVATE, "declares a fixed sum"),
        (Twice, PRIVATE, "one noisy sum a round"),
        (Forgetful, {}, "entries of the first state"),
        (Summarising, {}, r"list\(values\)"),
        (Averaging, {"model.personal": "head"}, "model.personal has no meaning"),
        (IFCA, {"server.momentum": 0.5}, r"\[server\] has no meaning"),
        (Gossip, PRIVATE, "peers have no server"),
        (Clashing, {"server.lr": 2.0}, "a state called 'optimizer'"),
        (Asking, {}, "or a property"),
        (Algorithm, {}, "must define first_state"),
    ],
)
def test_no_setting_is_dropped_in_silence(method, settings, message):
    def traced():
        bound, federation = build(TINY | settings, data=small_images(), method=method)
        jax.eval_shape(bound.step, KEY, jax.eval_shape(bound.init, KEY, federation), federation)

    with pytest.raises(InputError, match=message):
        traced()
