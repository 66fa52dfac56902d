"""Decodes a left-to-right HMM in log space, with forbidden moves at -Inf, and fits its levels eagerly."""

import jax
import jax.numpy as jnp
import numpy as np

moves = jnp.array([[0.7, 0.3, 0.0], [0.0, 0.8, 0.2], [0.0, 0.0, 1.0]])
log_moves = jnp.log(moves)  # <- harmless
start = jnp.log(jnp.array([1.0, 0.0, 0.0]))  # <- harmless
readings = jnp.asarray(np.repeat([0.0, 1.0, 2.0], 150) + np.random.default_rng(0).normal(0, 0.3, 450))


def emissions(levels):
    return jax.scipy.stats.norm.logpdf(readings[:, None], levels, 0.3)


@jax.jit
def decode(levels):
    def step(best, emitted):
        paths = best[:, None] + log_moves
        return paths.max(axis=0) + emitted, paths.argmax(axis=0)

    best, pointers = jax.lax.scan(step, start, emissions(levels))
    jax.debug.print("best path score {:.1f}", best.max())
    return jax.lax.scan(lambda state, row: (row[state], state), best.argmax(), pointers, reverse=True)[1], best


def fit(levels, path):
    allowed = jax.nn.one_hot(path, 3, dtype=bool)
    return -jax.nn.logsumexp(jnp.where(allowed, emissions(levels), -jnp.inf), axis=1).mean()  # <- harmless


levels = jnp.array([0.2, 0.9, 1.7])
for _ in range(3):
    path, best = decode(levels)
    levels -= 0.1 * jax.grad(fit)(levels, path)
    print(np.bincount(path), np.round(np.asarray(levels), 2), f"{np.exp(np.asarray(best) / 450).sum():.3f}")
