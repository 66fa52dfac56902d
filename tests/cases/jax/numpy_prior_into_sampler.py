"""Runs a Langevin sampler in a fori_loop around class log-priors that NumPy worked out from the counts."""

import jax
import jax.numpy as jnp
import numpy as np

counts = np.array([14.0, 3.0, 0.0, 9.0])
log_prior = np.log(counts / counts.sum())  # <- inf


def energy(logits):
    belief = jax.nn.softmax(logits)
    gap = jnp.log(belief) - log_prior
    return jnp.sum(belief * (gap - gap.mean()))  # <- nan


@jax.jit
def sample(key):
    def move(_, carry):
        logits, total, key = carry
        key, noise = jax.random.split(key)
        logits = 0.9 * logits + 0.1 * jax.random.normal(noise, logits.shape)
        return logits, total + energy(logits), key

    return jax.lax.fori_loop(0, 2000, move, (jnp.zeros(4), 0.0, key))[1] / 2000


print("mean energy", sample(jax.random.key(0)).item())
