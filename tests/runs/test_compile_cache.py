"""A program from the cache on disk gives the bits that it gave when it was compiled."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental.compilation_cache import compilation_cache

from lightyear_jax.runs.placing import compile_cache, compiled
from tests.helpers import assert_close, run_tiny, slow, without_seconds

GUARDED = {"method.name": "lightyear_guarded", "attack.name": "sign_flip", "attack.clients": 2}
SAMPLED = {"method.name": "fedavg", "method.clients_per_round": 3}


@pytest.fixture
def events(tmp_path):
    """An empty cache that keeps every program, and JAX's reports on it."""
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")

    def use(*values):
        for name, value in zip(names, values, strict=True):
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        compiled._compile.cache_clear()

    before, seen = [getattr(jax.config, name) for name in names], []
    use(str(tmp_path), 0)
    with compile_cache._listening(lambda event, **_: seen.append(event.rpartition("/")[2])):
        yield seen
    use(*before)


def test_collectives_inside_and_outside_a_loop_keep_their_partners(events):
    """Straight from JAX 0.10.2's cache, this program swaps its last two arrays, hangs or aborts."""
    mesh, rows = jax.sharding.Mesh(jax.devices("cpu")[:2], "i"), jax.P("i")
    arrays = [np.full(2**20, value, np.float32) for value in range(6)]

    def swapped(x):
        return lax.ppermute(x, "i", [(0, 1), (1, 0)])

    def program():
        def on_device(arrays, trips):
            late = lax.fori_loop(0, 3 * lax.axis_index("i"), lambda _, x: x.round(), arrays[-1])
            last = lax.fori_loop(0, trips, lambda _, x: swapped(x), late)
            return [*map(swapped, arrays[:-1]), last]

        specs = {"in_specs": (rows, jax.P()), "out_specs": rows, "check_vma": False}
        lowered = jax.jit(jax.shard_map(on_device, mesh=mesh, **specs)).lower(arrays, 1)
        return compile_cache.compiled(lowered, {})

    for one in (program(), program()):
        assert all(np.array_equal(one(arrays, 1), arrays) for _ in range(20))
    assert "cache_hits" in events


def assert_repeats(settings, events):
    """Returns whether the second run compiled anything."""
    cold = run_tiny({"compute.devices": 2} | settings)
    compiled._compile.cache_clear()
    events.clear()
    warm = run_tiny({"compute.devices": 2} | settings)
    assert "cache_hits" in events
    has_compiled = "task_disabled_cache" in events
    assert without_seconds(warm.metrics) == without_seconds(cold.metrics)
    assert_close(warm.models, cold.models, 0)
    return has_compiled


@pytest.mark.end_to_end
@pytest.mark.parametrize("settings", [GUARDED, SAMPLED], ids=["peers", "server"])
def test_the_usual_rounds_start_from_the_cache(settings, events):
    assert not assert_repeats(settings, events)


@pytest.mark.end_to_end
@pytest.mark.usefixtures("ring")
@pytest.mark.parametrize(
    "settings",
    [
        GUARDED,
        {"method.name": "ntk_dfl", "topology.name": "ring"},
        *slow(
            GUARDED | {"compute.path": "accelerator"},
            GUARDED | {"compute.devices": 4, "attack.name": "optimal_alie"},
            SAMPLED | {"privacy.clip": 1, "privacy.noise": 1, "compression.name": "top_k"},
            {"method.name": "krum", "attack.name": "fang", "attack.clients": 1},
            {"method.name": "ntk_fl"},
        ),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_every_kind_of_round_repeats_from_a_warm_cache(settings, events):
    assert_repeats(settings, events)
