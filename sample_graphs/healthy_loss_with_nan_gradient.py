"""A finite loss whose gradient is NaN: one of the points lies exactly on the centre.

nandebug grad healthy_loss_with_nan_gradient.nangraph --of loss --wrt centre
"""

import sys

import numpy as np

import nandebug

points = np.array([[0.0, 0], [4, 1], [2, 2], [1, 5], [3, 2]])
centre = points.mean(axis=0)

with nandebug.record() as graph:
    offsets = points - centre
    distances = np.sqrt((offsets**2).sum(axis=1))
    loss = distances.mean()

graph.save(sys.argv[1])
