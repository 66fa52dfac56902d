"""A classifier's forward pass, on features of which one was never scaled."""

import sys

import numpy as np

import nandebug

rng = np.random.default_rng(0)
features = rng.normal(size=(8, 4)).astype(np.float32)
features[4, 2] = 310
weights = rng.normal(0, 0.5, (4, 3)).astype(np.float32)
targets = np.eye(3, dtype=np.float32)[rng.integers(0, 3, 8)]

with nandebug.record() as graph:
    logits = features @ weights
    scores = np.exp(logits)
    probs = scores / scores.sum(axis=1, keepdims=True)
    loss = np.square(probs - targets).mean()

graph.save(sys.argv[1])
