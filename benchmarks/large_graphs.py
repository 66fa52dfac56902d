"""Saving, loading, checking and printing large graphs, and printing against PyTensor. Prints Markdown tables.

Each graph is timed at two sizes: the work is linear if the time for one node stays the same.
"""

import io
import sys
import tempfile
import time
from functools import reduce
from pathlib import Path

import numpy as np

import nandebug


def chain(nodes):
    """A NaN at the bottom that spreads to the top."""
    x = np.log(np.array([-1.0, 1.0]))
    for _ in range(nodes):
        x = -x
    return x


def training(nodes):
    """Weights that every step shares, and a running loss beside them."""
    x, y, w, total = np.eye(3), np.ones(3), np.zeros(3), np.zeros(())
    for _ in range(nodes // 8):
        error = x @ w - y
        total = total + error @ error
        w = w - np.tanh(x @ np.sin(error))
    return np.log(-total), w


def seconds(work, rounds=1):
    """The CPU time of the best round, and what the work returned."""
    best = float("inf")
    for _ in range(rounds):
        start = time.process_time()
        result = work()
        best = min(best, time.process_time() - start)
    return best, result


class Sink(io.TextIOBase):
    def write(self, text):
        return len(text)


def stages(program, nodes, path):
    with np.errstate(all="ignore"), nandebug.record() as recorded:
        program(nodes)
    count = len(recorded)
    times = [seconds(lambda graph=recorded: graph.save(path))[0]]
    del recorded
    elapsed, graph = seconds(lambda: nandebug.load(path))
    times += [elapsed, seconds(lambda: str(nandebug.check(graph)))[0]]
    times += [seconds(lambda p=p: nandebug.debugprint(graph, file=Sink(), profile=p))[0] for p in (False, True)]
    cells = " | ".join(f"{elapsed:.2f} s ({elapsed / count * 1e6:.1f} µs)" for elapsed in times)
    print(f"| {program.__name__} | {count:,} | {cells} |", flush=True)


def forest(x, tanh):
    """Shallow, since `dprint` recurses."""
    return [reduce(lambda value, _: tanh(value) * x, range(10), x) for _ in range(2000)]


def against_pytensor():
    import pytensor
    import pytensor.tensor as pt

    theirs = forest(pt.vector("x"), pt.tanh)
    with nandebug.record() as ours:
        forest(np.ones(2), np.tanh)
    printers = {
        "PyTensor's `dprint`": lambda: pytensor.dprint(theirs, file="str"),
        "`debugprint`": lambda: nandebug.debugprint(ours, file="str"),
    }
    rounds = [[seconds(printer) for printer in printers.values()] for _ in range(7)]
    print("\n| Printer | Lines | Time for a line |\n| --- | --- | --- |")
    for name, runs in zip(printers, zip(*rounds, strict=True), strict=True):
        elapsed, text = min(runs)
        lines = len(text.splitlines())
        print(f"| {name} | {lines:,} | {elapsed / lines * 1e6:.1f} µs |")


def heavy_values(path, gibibytes=2):
    graph, value = nandebug.Graph(), np.ones(1 << 23)
    for number in range(gibibytes * 16):
        operands = tuple(graph.nodes[-1:])
        graph.nodes.append(nandebug.Node(number, "negative", operands, value.shape, np.float64, None, kept=value))
    graph.save(path)
    elapsed, _ = seconds(lambda: nandebug.debugprint(nandebug.load(path).nodes[-1], depth=5, file="str"), rounds=3)
    print(f"\nOpening a file of {path.stat().st_size / 2**30:.1f} GiB and printing five levels: {elapsed * 1e3:.1f} ms")


def main(scale=1.0):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "large.nangraph"
        print("| Graph | Nodes | Save | Load | Check | Print | Print with `profile` |\n" + "| --- " * 7 + "|")
        for program, nodes in ((chain, 20_000), (chain, 200_000), (training, 100_000), (training, 1_000_000)):
            stages(program, int(nodes * scale), path)
        against_pytensor()
        heavy_values(path)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
