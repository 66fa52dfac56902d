"""The entropy of a die that never showed a five."""

import sys

import numpy as np

import nandebug

counts = np.array([12.0, 9, 14, 11, 0, 10])

with nandebug.record() as graph:
    shares = counts / counts.sum()
    surprise = -np.log2(shares)
    entropy = (shares * surprise).sum()

graph.save(sys.argv[1])
