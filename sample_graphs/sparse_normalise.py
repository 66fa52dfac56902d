"""Scales each document's word counts to sum to one, after a stop word has been zeroed."""

import sys

import numpy as np
from scipy import sparse

import nandebug

counts = sparse.csr_array(np.array([[2.0, 1, 0, 1], [3, 0, 0, 0], [1, 0, 4, 2]]))
counts.data[counts.indices == 0] = 0

with nandebug.record() as graph:
    scale = 1 / counts.sum(axis=1)
    shares = counts.multiply(scale[:, None])
    typical = shares.sum(axis=0)

graph.save(sys.argv[1])
