"""A label in a config is the label as the data has it."""

import numpy as np
import pytest

from lightyear_jax import InputError
from lightyear_jax.config import loading, parsing

pytestmark = pytest.mark.filterwarnings("ignore:The labels of")


def loaded(labels, settings):
    y = np.resize(labels, 30)
    return loading.load(parsing.load(settings, data=(np.arange(60.0).reshape(30, 2), y)))


def aimed(labels, target, name="class_drop"):
    return loaded(labels, {"attack": {"name": name, "clients": 1, "target": target}})


@pytest.mark.parametrize("name", ["class_drop", "backdoor", "model_replacement"])
@pytest.mark.parametrize(
    ("labels", "target", "logit", "stored"),
    [
        ([0, 1, 2], 2, 2, 2),
        ([1, 2, 3], 1, 0, 1),
        ([1, 2, 3], "3", 2, 3),
        ([1, 2, 3], None, 0, 1),
        (["ill", "well"], "Well", 1, "well"),
        (["ill", "well"], 1, 1, "well"),
        (["-1", "1"], -1, 1, "-1"),
    ],
    ids=str,
)
def test_an_attack_aims_at_the_label(name, labels, target, logit, stored):
    found = aimed(labels, target, name)
    assert found.config.attack.part.target == logit
    assert found.config.dotted_keys()["attack.target"] == stored
    assert aimed(labels, stored, name).identity == found.identity


@pytest.mark.parametrize(
    ("labels", "target"), [([1, 2, 3], 0), ([0, 1, 2], 3), (["ill", "well"], "sick")], ids=str
)
def test_a_target_that_is_no_label_is_refused_with_the_labels(labels, target):
    with pytest.raises(InputError, match=f"no class. Give one of {', '.join(map(str, labels))}"):
        aimed(labels, target)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.class_weights": [1, 1]}, "one for each of 1, 2, 3"),
        ({"train.class_weights": [0, 0, 0]}, "nothing would be learnt"),
        ({"train.class_weights": [0, 0, 0, 1], "data.classes": [1, 2, 3, 4]}, "nothing would be"),
    ],
    ids=str,
)
def test_class_weights_must_weigh_a_class(settings, message):
    with pytest.raises(InputError, match=message):
        loaded([1, 2, 3], settings)
