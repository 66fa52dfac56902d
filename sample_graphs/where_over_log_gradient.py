"""The gradient of a finite loss, as nandebug computes it: `where` guards the log, but not the log's derivative."""

import sys

import numpy as np

import nandebug

rates = np.array([0.5, 0.0, 2.0, 1.5])

with nandebug.record() as graph:
    logs = np.where(rates > 0, np.log(rates), 0)
    loss = logs.sum()

nandebug.grad(graph, of="loss", wrt=["rates"]).save(sys.argv[1])
