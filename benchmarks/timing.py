"""Each way of running a step takes its turn in each round, and its best round counts."""

import time


def best_times(block, contexts, rounds=7):
    best = [float("inf")] * len(contexts)
    for _ in range(rounds):
        for number, context in enumerate(contexts):
            start = time.perf_counter()
            with context():
                block()
            best[number] = min(best[number], time.perf_counter() - start)
    return best
