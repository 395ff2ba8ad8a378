"""The built-in attacks, by name."""

from lightyear_jax.stages import Attack
from lightyear_jax.stages.attacks.adaptive import Adaptive
from lightyear_jax.stages.attacks.alie import Alie
from lightyear_jax.stages.attacks.backdoor import Backdoor
from lightyear_jax.stages.attacks.class_drop import ClassDrop
from lightyear_jax.stages.attacks.dissensus import Dissensus
from lightyear_jax.stages.attacks.dynamic import Dynamic
from lightyear_jax.stages.attacks.fang import Fang
from lightyear_jax.stages.attacks.head import Head
from lightyear_jax.stages.attacks.ipm import Ipm
from lightyear_jax.stages.attacks.label_flip import LabelFlip
from lightyear_jax.stages.attacks.mimic import Mimic
from lightyear_jax.stages.attacks.min_max import MinMax
from lightyear_jax.stages.attacks.min_sum import MinSum
from lightyear_jax.stages.attacks.model_replacement import ModelReplacement
from lightyear_jax.stages.attacks.noise import Noise
from lightyear_jax.stages.attacks.non_finite import NonFinite
from lightyear_jax.stages.attacks.optimal_alie import OptimalAlie
from lightyear_jax.stages.attacks.optimal_ipm import OptimalIpm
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
    "min_max": MinMax,
    "min_sum": MinSum,
    "fang": Fang,
    "mimic": Mimic,
    "optimal_alie": OptimalAlie,
    "optimal_ipm": OptimalIpm,
    "dissensus": Dissensus,
    "model_replacement": ModelReplacement,
    "adaptive": Adaptive,
}
