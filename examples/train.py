"""Softmax regression whose learning rate warms up for too long. It has no nandebug in it."""

import numpy as np


def softmax(logits):
    scores = np.exp(logits)
    return scores / scores.sum(axis=1, keepdims=True)


rng = np.random.default_rng(0)
labels = rng.integers(0, 4, 80)
x = (rng.normal(size=(4, 6))[labels] + rng.normal(0, 2, (80, 6))).astype(np.float32)
targets = np.eye(4, dtype=np.float32)[labels]
weights = np.zeros((6, 4), np.float32)

for step in range(60):
    logits = x @ weights
    error = softmax(logits) - targets
    weights -= 0.02 * 1.15**step * x.T @ error / len(x)

loss = np.square(error).mean()
print("loss:", loss)
