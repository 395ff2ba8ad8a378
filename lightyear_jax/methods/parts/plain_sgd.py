"""For methods that read a round's mean gradient off its update."""

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core.errors import InputError
from lightyear_jax.methods import Trainer
from lightyear_jax.methods.rounds.gathering import Gathering


def require(trainer: Trainer, what: str) -> None:
    train = trainer.options
    if train.optimizer != "sgd" or train.momentum or train.clip_norm or not train.lr:
        raise InputError(
            f"{what} hold only under plain SGD. Set train.optimizer = sgd "
            "and train.lr above 0, and unset train.momentum and train.clip_norm."
        )


def span(trainer: Trainer, samples: Samples, round: Array) -> Array:
    """Kη: the update of a round of K steps is −Kη times their mean gradient."""
    return trainer.steps(samples) * trainer.learning_rate(round)


def inverse_spans(gathering: Gathering) -> Array:
    """[clients]: 1/(Kη), or 0 for a peer that takes no step."""
    peers = gathering.peers
    spans = jax.vmap(span)(peers.trainer, gathering.train, peers.round)
    return jnp.where(spans > 0, 1 / spans, 0)
