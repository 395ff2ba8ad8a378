"""An optax optimiser, from its name or from the user's own factory."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from lightyear_jax.core import keys
from lightyear_jax.core.errors import InputError
from lightyear_jax.host import plugins
from lightyear_jax.host.plugins import Own

# Schedule-free weights are not those to evaluate or to send.
_NO_OPTIMIZERS = ("_", "scale_by", "schedule_free")
_TINY = 1e-30  # under a root it changes no step, and keeps the step's derivative finite at zero


@functools.cache
def named() -> dict[str, Callable[..., Any]]:
    """Each function of optax that makes an optimiser from a learning rate alone."""
    return {
        name: function
        for name, function in (vars(optax.contrib) | vars(optax)).items()
        if isinstance(function, types.FunctionType | functools.partial)
        and not name.startswith(_NO_OPTIMIZERS)
        and list(inspect.signature(function).parameters)[:1] == ["learning_rate"]
        and set(plugins.required(function)) <= {"learning_rate"}
    }


def defaults(choice: str | Own) -> dict[str, Any]:
    """The parameters that a config can reach: none of an own factory."""
    parameters = {} if isinstance(choice, Own) else inspect.signature(named()[choice]).parameters
    return {name: one.default for name, one in parameters.items()}


def is_built(choice: str | Own) -> bool:
    """Whether it has its learning rate already."""
    return isinstance(choice, Own) and isinstance(choice.function, optax.GradientTransformation)


def create(
    choice: str | Own,
    rate: Array,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
) -> Any:
    """Checkpoints name its state by the position in this chain."""
    takes, extras = defaults(choice), dict[str, Any]()
    before = [] if clip_norm is None else [optax.clip_by_global_norm(clip_norm)]
    if "weight_decay" in takes:
        extras["weight_decay"] = 0.0 if weight_decay is None else weight_decay
    elif weight_decay is not None:
        before.append(optax.add_decayed_weights(weight_decay))
    if "momentum" in takes and momentum is not None:
        extras["momentum"] = momentum
    if takes.get("eps_root") == 0:
        extras["eps_root"] = _TINY
    if "key" in takes:
        extras["key"] = 0  # `reseeded` replaces it
    factory = choice.function if isinstance(choice, Own) else named()[choice]
    return optax.chain(*before, factory if is_built(choice) else factory(rate, **extras))


def reseeded(state: Any, key: Array) -> Any:
    """An optimiser that draws noise draws it from the client's key for the round."""
    if not optax.tree.get_all_with_path(state, "rng_key", _is_key):
        return state
    return optax.tree.set(state, _is_key, rng_key=key)


def _is_key(path: Any, value: Any) -> bool:
    return keys.is_key(value)


def check(choice: str | Own, params: Any, key: str = "train.optimizer") -> None:
    """Refuse an optimiser that cannot take a step from a gradient alone."""

    def one_step(rate: Array, params: Any) -> Any:
        optimizer = create(choice, rate)
        return optimizer.update(params, optimizer.init(params), params)

    try:
        with plugins.blame_user_code():
            jax.eval_shape(
                one_step, 0.1, params if isinstance(choice, Own) else jax.tree.leaves(params)[-1]
            )
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{key} = {choice} cannot take a step ({str(error).splitlines()[0]}). Give "
            "one that needs only gradients: a name, or a function from a learning rate to one."
        ) from error
