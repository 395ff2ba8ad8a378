"""Learn a server's rate, by the gradient of the validation loss through five whole rounds.

python docs/examples/learned_rate.py
"""

import jax
import jax.numpy as jnp
import optax

from lightyear_jax import build

config = {
    "method.name": "fedavg",
    "data": {"clients": 4, "samples_per_client": 128},
    "model.hidden": 16,
    "train": {"optimizer": "sgd", "lr": 0.01},
    "compute.differentiable": True,
}
method, federation = build(config)
key = jax.random.key(0)


@jax.jit
@jax.value_and_grad
def loss_after_five_rounds(log_rate, federation):
    tuned = method.with_options({"server.lr": jnp.exp(log_rate)})

    def one_round(state, _):
        return tuned.step(key, state, federation)[0], None

    state, _ = jax.lax.scan(one_round, tuned.init(key, federation), length=5)
    model, validation = tuned.global_model(state), federation.validation
    losses = jax.vmap(tuned.trainer.loss, (None, 0))(model, validation)
    return losses[: federation.clients].mean()


log_rate, optimizer = jnp.zeros(()), optax.adam(0.2)
moments = optimizer.init(log_rate)
for _ in range(12):
    loss, slope = loss_after_five_rounds(log_rate, federation)
    print(f"server.lr = {jnp.exp(log_rate):.2f}: validation loss {loss:.3f}")
    update, moments = optimizer.update(slope, moments)
    log_rate += update
