"""Fits a log-normal model with optax.apply_if_finite, keeping the best loss and a NaN-padded history."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

optimizer = optax.apply_if_finite(optax.sgd(0.05, momentum=0.9), max_consecutive_errors=3)


def loss_fn(params, claims):
    logs = jnp.log(claims)  # <- harmless
    return jnp.mean(0.5 * ((logs - params["mean"]) * jnp.exp(-params["spread"])) ** 2 + params["spread"])


@jax.jit
def train_step(params, state, best, claims):
    loss, grads = jax.value_and_grad(loss_fn)(params, claims)
    updates, state = optimizer.update(grads, state, params)
    best = jnp.where(jnp.isfinite(loss), jnp.minimum(best, loss), best)
    return optax.apply_updates(params, updates), state, best


rng = np.random.default_rng(0)
params = {"mean": jnp.zeros(()), "spread": jnp.zeros(())}
state, best = optimizer.init(params), jnp.array(jnp.inf)
history = jnp.full(50, jnp.nan)  # <- harmless
for step in range(30):
    claims = rng.lognormal(1.0, 0.5, 32)
    claims[0] *= -1 if step % 7 == 0 else 1
    params, state, best = train_step(params, state, best, claims)
    history = history.at[step].set(params["mean"])
print(f"best {best:.3f}, average mean {jnp.nanmean(history):.3f}, skipped {state.total_notfinite}")
