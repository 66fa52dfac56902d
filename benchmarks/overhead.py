"""Time steps bare, under `watch` and under `record`, in turn, on one thread. Prints ratios to the bare step."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import contextlib
import sys

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from timing import best_of, best_times, print_head

import nandebug

rng = np.random.default_rng(0)


def mlp(size, steps):
    x, y = rng.normal(size=(2, size, size))
    w1, w2 = rng.normal(0, size**-0.5, (2, size, size))

    def block():
        nonlocal w1, w2
        for _ in range(steps):
            hidden = np.tanh(x @ w1)
            error = (hidden @ w2 - y) / size
            back = (error @ w2.T) * (1 - hidden**2)
            w2 -= 1e-3 * (hidden.T @ error)
            w1 -= 1e-3 * (x.T @ back)

    return block


def pytensor_ratio(size, steps):
    """The same MLP under PyTensor's `NanGuardMode`, against the same PyTensor function without it."""
    import pytensor
    import pytensor.tensor as pt
    from pytensor.compile.debug.nanguardmode import NanGuardMode

    x, y = map(pytensor.shared, rng.normal(size=(2, size, size)))
    w1, w2 = map(pytensor.shared, rng.normal(0, size**-0.5, (2, size, size)))
    hidden = pt.tanh(x @ w1)
    error = (hidden @ w2 - y) / size
    back = (error @ w2.T) * (1 - hidden**2)
    updates = {w2: w2 - 1e-3 * (hidden.T @ error), w1: w1 - 1e-3 * (x.T @ back)}
    modes = None, NanGuardMode(nan_is_error=True, inf_is_error=True, big_is_error=False)
    functions = [pytensor.function([], [], updates=updates, mode=mode) for mode in modes]
    plain, guarded = best_of([lambda f=f: [f() for _ in range(steps)] for f in functions])
    return f"{guarded / plain:.2f}×"


def stencil(size, steps):
    u = rng.random((size, size))

    def block():
        for _ in range(steps):
            u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])

    return block


def attention(size, steps):
    query, key, value = rng.normal(size=(3, size, 64)).astype(np.float32)
    mask = np.triu(np.full((size, size), -np.inf, np.float32), 1)

    def block():
        for _ in range(steps):
            scores = query @ key.T / 8 + mask
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            (weights / weights.sum(axis=1, keepdims=True)) @ value

    return block


def scalar_loop(steps):
    x, y = rng.normal(size=(2, steps))

    def block():
        for i in range(1, steps):
            y[i] = 0.9 * y[i - 1] + x[i]

    return block


def table(rows):
    frame = pd.DataFrame(rng.normal(size=(rows, 4)), columns=list("abcd")).assign(key=rng.integers(0, 50, rows))
    frame.loc[::9, "a"] = np.nan
    return lambda: frame.assign(e=frame.a * frame.b).fillna(0).groupby("key").agg(["mean", "std"]).to_numpy().sum()


def classifier(rows):
    x = rng.normal(size=(rows, 20))
    y = x[:, 0] + rng.normal(size=rows) > 0
    return lambda: LogisticRegression().fit(x, y).score(x, y)


STEPS = {
    "MLP, 32 × 32, 200 steps": lambda: mlp(32, 200),
    "MLP, 1024 × 1024": lambda: mlp(1024, 1),
    "in-place stencil, 1000 × 1000": lambda: stencil(1000, 5),
    "attention with a -Inf mask, 32": lambda: attention(32, 50),
    "attention with a -Inf mask, 1024": lambda: attention(1024, 3),
    "scalar loop, 5,000 elements": lambda: scalar_loop(5000),
    "pandas with gaps, 100,000 rows": lambda: table(100_000),
    "scikit-learn fit, 20,000 rows": lambda: classifier(20_000),
    "one small op": lambda: lambda: np.ones(1),
}
PYTENSOR = {"MLP, 32 × 32, 200 steps": (32, 200), "MLP, 1024 × 1024": (1024, 1)}


if __name__ == "__main__":
    print_head("Step", "Bare", "`watch`", "`record`", "`NanGuardMode`")
    for title, make in STEPS.items():
        if all(word in title for word in sys.argv[1:]):
            bare, *others = best_times(make(), [contextlib.nullcontext, nandebug.watch, nandebug.record], 15)
            cells = [f"{each / bare:.2f}×" if bare > 1e-4 else f"{each * 1e3:.2f} ms" for each in others]
            cells.append(pytensor_ratio(*PYTENSOR[title]) if title in PYTENSOR else "")
            print(f"| {title} | {bare * 1e3:.3g} ms | {' | '.join(cells)} |")
