"""A filter in a jitted scan, whose likelihoods all underflow at one outlying reading."""

import sys

import jax
import jax.numpy as jnp

import nandebug

levels = jnp.array([0.0, 1.0, 2.0])
readings = jnp.array([0.1, 0.9, 1.1, 25.0, 1.9])


def update(belief, reading):
    joint = belief * jnp.exp(-((reading - levels) ** 2))
    belief = joint / joint.sum()
    return belief, None


@jax.jit
def estimate(readings):
    belief, _ = jax.lax.scan(update, jnp.ones(3) / 3, readings)
    return belief @ levels


with nandebug.record() as graph:
    level = estimate(readings)

graph.save(sys.argv[1])
