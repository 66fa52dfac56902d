"""Matches a gesture to templates by banded dynamic time warping in a compiled kernel."""

import numpy as np
from numba import njit


@njit
def fill(cost, a, b, band):
    for i in range(1, a.size + 1):
        for j in range(max(1, i - band), min(b.size, i + band) + 1):
            cost[i, j] = abs(a[i - 1] - b[j - 1]) + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])


def distance(a, b):
    cost = np.full((a.size + 1, b.size + 1), np.inf)  # <- harmless
    cost[0, 0] = 0
    fill(cost, a, b, 6)
    return cost[-1, -1]


rng = np.random.default_rng(13)
time = np.linspace(0, 1, 40)
templates = {"wave": np.sin(12 * time), "swipe": 2 * time - 1, "hold": np.ones(15)}
gesture = np.sin(12 * time**1.15) + rng.normal(0, 0.05, time.size)
distances = {name: distance(gesture, template) for name, template in templates.items()}
best = min(distances, key=distances.get)
print(f"recognised {best} at distance {distances[best]:.3f}")
