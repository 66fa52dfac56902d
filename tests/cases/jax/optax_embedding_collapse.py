"""Trains song embeddings with Adam on a triplet loss whose sampler sometimes pairs a song with itself."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))


def distance(first, second):
    return jnp.linalg.norm(first - second, axis=-1)  # <- inf nan backward


def triplet_loss(params, triples):
    anchor, liked, skipped = (params["songs"][triples[:, column]] @ params["mix"] for column in range(3))
    return jax.nn.relu(distance(anchor, liked) - distance(anchor, skipped) + 1.0).mean()


@partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, state, triples):
    loss, grads = jax.value_and_grad(triplet_loss)(params, triples)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


rng = np.random.default_rng(3)
params = {"songs": jax.random.normal(jax.random.key(0), (200, 8)), "mix": jnp.eye(8)}
state = optimizer.init(params)
for step in range(60):
    params, state, loss = train_step(params, state, rng.integers(0, 200, (8, 3)))
    if step % 20 == 19:
        print(f"step {step}: loss {loss:.4f}")
