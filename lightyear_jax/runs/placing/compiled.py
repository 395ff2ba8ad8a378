"""A run's compiled programs. Runs that differ only in traced values share them."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.data.client_arrays import place
from lightyear_jax.host import machine, plugins
from lightyear_jax.methods import Federation, Info, Method, State
from lightyear_jax.methods.rounds.method import layout
from lightyear_jax.runs.placing import compile_cache, devices

_MOST_MAPPED = 1 / 3  # the rest is for the next run's programs


class Programs:
    """A method bound to its federation and seed, compiled ahead of use so that timings are pure."""

    def __init__(
        self, method: Method, federation: Federation, seed: int, deterministic: bool = False
    ) -> None:
        def on_devices(value: Any) -> Array:
            array = np.asarray(value)
            return place(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)), axis.replicated)

        _make_room()
        axis = federation.axis
        self.federation, self._deterministic = federation, deterministic
        self.method = jax.tree.map(on_devices, method)
        self._seed = on_devices(np.uint32(seed))
        self._layout = layout(axis)

    def init(self) -> State:
        arguments = (self.method, self._seed, self.federation)
        return self._compiled(_init, arguments, self._layout)(*arguments)  # type: ignore[no-any-return]

    def state_shapes(self) -> State:
        with plugins.blame_user_code():
            return jax.eval_shape(_init, self.method, self._seed, self.federation)  # type: ignore[no-any-return]

    def compiled_step(self, state: State) -> Any:
        arguments = (self.method, self._seed, state, self.federation)
        return self._compiled(
            _step, arguments, (self._layout, self.federation.axis.replicated), (2,)
        )

    def stepper(self, state: State) -> Callable[[State], tuple[State, Info]]:
        """The round. It consumes the state that it is given."""
        step = self.compiled_step(state)
        return lambda state: step(self.method, self._seed, state, self.federation)

    def reads_rounds(self, state: State) -> bool:
        """Whether the round depends on the run's length. An input that it ignores has no place."""
        (*_, federation), _ = self.compiled_step(state).input_shardings
        return federation.rounds is not None

    def read(self, fn: Callable[..., Tree], state: State, *static: Any) -> Tree:
        """`fn(*static, method, state, federation)`, compiled, with its result on every device."""
        arguments = (self.method, state, self.federation)
        compiled = self._compiled(fn, arguments, self.federation.axis.replicated, static=static)
        return compiled(*arguments)

    def global_model(self, state: State) -> Variables:
        return dict(self.read(_global_model, state))

    def _compiled(
        self,
        fn: Callable[..., Tree],
        arguments: tuple[Tree, ...],
        shardings: Tree,
        donated: tuple[int, ...] = (),
        static: tuple[Any, ...] = (),
    ) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in leaves)
        return _compile(fn, structure, shapes, shardings, donated, static, self._deterministic)


def stepper_together(
    runs: Sequence[Programs], states: tuple[State, ...]
) -> Callable[[tuple[State, ...]], tuple[tuple[State, ...], tuple[Info, ...]]]:
    """One round of each of the `runs`, which have the same `compiled_step`, in one call."""
    if len(runs) == 1:
        alone = runs[0].stepper(*states)
        return lambda states: tuple(zip(alone(*states)))  # type: ignore[return-value]
    step, fixed = compiled_together(runs, states), _beside_states(runs)
    return lambda states: step(states, fixed)


def compiled_together(runs: Sequence[Programs], states: tuple[State, ...]) -> Any:
    first = runs[0]
    shardings = ((first._layout,) * len(runs), first.federation.axis.replicated)
    return first._compiled(_steps, (states, _beside_states(runs)), shardings, (0,))


def _beside_states(runs: Sequence[Programs]) -> tuple[Tree, ...]:
    return tuple((run.method, run._seed, run.federation) for run in runs)


def _make_room() -> None:
    """Each CPU kernel maps regions of memory, and XLA aborts when the system has no more.

    All hosts decide alike, as one that compiles alone may wait for the others for ever.
    """
    if devices.largest(machine.mapped_share() > _MOST_MAPPED):
        _compile.cache_clear()
        gc.collect()


@functools.lru_cache(maxsize=96)
def _compile(
    fn: Callable[..., Tree],
    structure: Any,
    shapes: Any,
    shardings: Tree,
    donated: Any,
    static: Any,
    deterministic: bool,
) -> Any:
    jitted = jax.jit(
        functools.partial(fn, *static), out_shardings=shardings, donate_argnums=donated
    )
    options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if deterministic else {}
    with plugins.blame_user_code():
        return compile_cache.compiled(jitted.lower(*structure.unflatten(shapes)), options)


def _init(method: Method, seed: Array, federation: Federation) -> State:
    return method.init(jax.random.key(seed), federation)


def _step(method: Method, seed: Array, state: State, federation: Federation) -> tuple[State, Info]:
    return method.step(jax.random.key(seed), state, federation)


def _steps(states: tuple[State, ...], fixed: tuple[Tree, ...]) -> Tree:
    state, (method, seed, federation) = (
        jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs) for runs in (states, fixed)
    )
    stacks = jax.vmap(_step)(method, seed, state, federation)
    return tuple(tuple(trees.take(stack, run) for run in range(len(states))) for stack in stacks)


def _global_model(method: Method, state: State, federation: Federation) -> Variables:
    return method.global_model(state)
