"""The personalised baselines, against NumPy."""

import numpy as np
import pytest

from lightyear_jax.core import trees
from tests.helpers import NormalisedCNN, assert_close, run_tiny
from tests.methods.toy import HEAD, Toy, loss


def with_mean_body(toy, after):
    return np.where(HEAD, after, toy.sizes / toy.sizes.sum() @ after)


def test_fedper_averages_bodies_alone():
    toy = Toy("fedper")
    for round in range(3):
        assert_close(toy.models(round + 1), with_mean_body(toy, toy.trained(round)[1]), 1e-5)
    assert toy.sent(0) == 10 * 4 * (~HEAD).sum()


def test_fedrep_trains_the_head_and_then_the_body():
    toy = Toy("fedrep", {"method.head_epochs": 3})
    for round in range(3):
        _, heads = toy.trained(round, steps=3, moving=HEAD)
        after = np.array([toy.sgd(heads[k], k, moving=~HEAD) for k in range(5)])
        assert_close(toy.models(round + 1), with_mean_body(toy, after), 1e-5)


def test_fedbn_is_one_round_of_fedavg_outside_batch_norm_and_of_local_training_within():
    def models(name):
        settings = {"method.name": name, "rounds": 1, "train.optimizer": "sgd", "train.lr": 0.1}
        return trees.named_leaves(run_tiny(settings, model=NormalisedCNN()).models)

    fedbn, fedavg, local = map(models, ["fedbn", "fedavg", "local"])
    for name, found in fedbn.items():
        wanted = (local if "BatchNorm" in name else fedavg)[name]
        np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize("layers", ["all", "head"])
def test_every_client_fine_tunes_the_new_model_whenever_it_is_scored(layers):
    sampled = {"method.clients_per_round": 2}
    toy = Toy("finetune", sampled | {"method": {"layers": layers, "epochs": 3}, "eval.every": 2})
    fedavg = Toy("fedavg", sampled)
    assert_close(toy.models(1), toy.models(0), 0)
    for round in (2, 3):
        _, tuned = fedavg.trained(round, steps=3, moving=HEAD | (layers == "all"))
        assert_close(toy.models(round), tuned, 1e-5)
    assert_close(toy.method.global_model(toy.states[3]), fedavg.models(3)[0], 1e-6)
    assert toy.sent(2) == fedavg.sent(2)


@pytest.mark.parametrize("downloads", [5, 2])
def test_fedfomo_weighs_its_best_liked_models_by_their_gain(downloads):
    toy = Toy("fedfomo", {"method.downloads": downloads, "method.explore": 0})
    affinity, moved = np.eye(5), 0
    for round in range(3):
        start, after = toy.trained(round)
        info, asked = toy.infos[round], 0
        for i in range(5):
            chosen = np.asarray(info["neighbours"][i])[np.isfinite(info["scores"][i])].tolist()
            asked += len(chosen)
            chosen += [i] * (len(chosen) < downloads)
            assert len(chosen) == downloads
            assert affinity[i, chosen].min() >= np.sort(affinity[i])[-downloads] - 1e-6
            losses = np.array([loss(one, *toy.validation[i]) for one in (start[i], *after[chosen])])
            gains = (losses[0] - losses[1:]) / np.linalg.norm(after[chosen] - start[i], axis=1)
            affinity[i, chosen] += gains
            weights = np.maximum(gains, 0)
            wanted = weights @ after[chosen] / weights.sum() if weights.any() else after[i]
            assert_close(toy.models(round + 1)[i], wanted, 1e-4)
            moved += np.abs(wanted - after[i]).max() > 1e-3
        assert toy.sent(round) == asked * 4 * 51
    assert moved
    assert_close(toy.states[3].per_client["memory"], affinity - np.eye(5), 1e-4)


def test_fedfomo_explores():
    def downloads(explore):
        toy = Toy("fedfomo", {"method.downloads": 2, "method.explore": explore})
        return toy.sent(0) // (4 * 51)

    assert downloads(0.0) == 5 < downloads(1.0), "at first only chance displaces the own model"
