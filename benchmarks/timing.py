"""Each way of running a step takes its turn in each round, and its best round counts."""

import time


def inside(context, block):
    def run():
        with context():
            block()

    return run


def best_of(ways, rounds=7):
    best = [float("inf")] * len(ways)
    for _ in range(rounds):
        for number, way in enumerate(ways):
            start = time.perf_counter()
            way()
            best[number] = min(best[number], time.perf_counter() - start)
    return best


def best_times(block, contexts, rounds=7):
    return best_of([inside(context, block) for context in contexts], rounds)


def print_head(*columns):
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
