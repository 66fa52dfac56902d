"""Sums the Lennard-Jones energy of a periodic argon lattice in a compiled kernel."""

import numpy as np
from numba import njit

BOX = 6.0


@njit(error_model="numpy")
def inverse_squares(x, y):
    out = np.zeros(x.size * (x.size - 1) // 2)
    pair = 0
    for i in range(x.size):
        for j in range(i):
            dx, dy = x[i] - x[j], y[i] - y[j]
            dx -= BOX * np.rint(dx / BOX)
            dy -= BOX * np.rint(dy / BOX)
            out[pair] = 1.0 / (dx * dx + dy * dy)
            pair += 1
    return out


def energy(x, y):
    closeness = inverse_squares(x, y)  # <- inf
    attraction = closeness**3
    pairs = 4 * (attraction**2 - attraction)  # <- nan
    return pairs.sum()


side = np.linspace(0, BOX, 5)
x, y = (axis.ravel() for axis in np.meshgrid(side, side))
print("energy per atom:", energy(x, y) / x.size)
