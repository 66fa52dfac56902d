"""Causal attention, whose -Inf mask is deliberate and harmless."""

import sys

import numpy as np

import nandebug

query, key, value = np.random.default_rng(1).normal(size=(3, 5, 4))
visible = np.tri(5, dtype=bool)

with nandebug.record() as graph:
    scores = np.where(visible, query @ key.T / 2, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    attended = weights @ value / weights.sum(axis=1, keepdims=True)

graph.save(sys.argv[1])
