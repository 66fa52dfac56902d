"""The log-density of a volatility model, whose variance a negative coefficient takes below 0."""

import sys

import pytensor
import pytensor.tensor as pt

import nandebug

returns, shock = pt.vector("returns"), pt.scalar("shock")
start = pt.ones(())
sigma = pytensor.scan(lambda r, s: pt.sqrt(0.1 + shock * r**2 + 0.5 * s**2), [returns], [start], return_updates=False)
logp = (-0.5 * (returns / sigma) ** 2 - pt.log(sigma)).sum()

graph = nandebug.from_pytensor(logp, {returns: [0.2, -0.4, 2.5, 0.1], shock: -0.1})
graph.save(sys.argv[1])
