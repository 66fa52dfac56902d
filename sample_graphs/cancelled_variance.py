"""A one-pass standard deviation of prices that hardly move."""

import sys

import numpy as np

import nandebug

prices = np.array([1000.1, 1000.1, 1000.11, 1000.1, 1000.1, 1000.1], np.float32)

with nandebug.record() as graph:
    variance = np.mean(prices**2) - np.mean(prices) ** 2
    spread = np.sqrt(variance)

graph.save(sys.argv[1])
