"""Unrolls a rematerialised float16 recurrent cell over sensor traces and differentiates its error."""

import jax
import jax.numpy as jnp


@jax.checkpoint
def cell(weights, state, reading):
    drive = state @ weights  # <- inf
    return jax.nn.relu(drive + reading)


def error(weights, traces):
    def run(trace):
        final, _ = jax.lax.scan(lambda h, x: (cell(weights, h, x), None), jnp.zeros(4, jnp.float16), trace)
        return final.astype(jnp.float32).sum()

    return jax.vmap(run, in_axes=1)(traces).max()


traces = jax.random.uniform(jax.random.key(1), (60, 3, 4), jnp.float16)
weights = jnp.full((4, 4), 0.4, jnp.float16)
print("peak energy", jax.jit(error)(weights, traces))
