"""The built-in attacks, by name."""

from lightyear_jax.stages import Attack
from lightyear_jax.stages.attacks.alie import Alie
from lightyear_jax.stages.attacks.backdoor import Backdoor
from lightyear_jax.stages.attacks.class_drop import ClassDrop
from lightyear_jax.stages.attacks.dynamic import Dynamic
from lightyear_jax.stages.attacks.head import Head
from lightyear_jax.stages.attacks.ipm import Ipm
from lightyear_jax.stages.attacks.label_flip import LabelFlip
from lightyear_jax.stages.attacks.noise import Noise
from lightyear_jax.stages.attacks.non_finite import NonFinite
from lightyear_jax.stages.attacks.random import Random
from lightyear_jax.stages.attacks.sign_flip import SignFlip


class NoAttack(Attack):
    """Nobody attacks."""


ATTACKS: dict[str, type[Attack]] = {
    "none": NoAttack,
    "noise": Noise,
    "sign_flip": SignFlip,
    "random": Random,
    "dynamic": Dynamic,
    "head": Head,
    "label_flip": LabelFlip,
    "ipm": Ipm,
    "alie": Alie,
    "nan": NonFinite,
    "backdoor": Backdoor,
    "class_drop": ClassDrop,
}
