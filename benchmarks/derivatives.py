"""CPU seconds to differentiate long recordings, in both modes."""

import time

import numpy as np

import nandebug


def chain(x):
    for _ in range(50_000):
        x = np.sin(x) * 1.0001
    return x.sum()


def fill(x):
    y = np.zeros(x.size)
    for i in range(1, x.size):
        y[i] = y[i - 1] / 2 + x[i]
    return y.sum()


def best(work, *args):
    spent = []
    for _ in range(3):
        start = time.process_time()
        work(*args)
        spent.append(time.process_time() - start)
    return f"{min(spent):.2f} s"


steps = np.random.default_rng(0).uniform(0.5, 1.5, 1_000_000)
for title, objective, start in [
    ("A chain of 100,000 ops", chain, np.ones(3)),
    ("A loop that fills 10,000 elements", fill, np.ones(10_000)),
    ("`cumsum` of a million elements", lambda x: np.cumsum(x).sum(), steps),
    ("`cumprod` of a million elements, which underflows", lambda x: np.cumprod(x).sum(), steps),
]:
    with nandebug.record() as graph:
        nandebug.name(objective(nandebug.name(start, "start")), "loss")
    times = best(nandebug.grad, graph, "loss", "start"), best(nandebug.jvp, graph, "loss", {"start": start})
    print(f"| {title} | {' | '.join(times)} |")
