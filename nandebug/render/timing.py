"""Each op's time with all that it depends on, in which an op that is reached by two paths counts once.

With the nodes in depth-first order, all that a node depends on is a few runs of neighbours, which running totals add
up. A tangled graph has many runs, and no linear way to an exact answer: past a budget, runs are joined, for a bound.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from nandebug.graph import Node
from nandebug.graph.graph import ancestry

Runs = list[tuple[int, int]]  # starts and ends, in order and apart

FREE_RUNS = 8_000_000
RUNS_PER_OPERAND = 16


@dataclass
class Profile:
    totals: dict[Node, float]
    bounds: set[Node]  # whose total is an upper bound
    everything: float


def profile_of(roots: list[Node]) -> Profile:
    order = _depth_first(roots)
    elapsed = [0.0, *accumulate(node.seconds for node in order)]
    last_reader = {operand: node for node in order for operand in node.operands + node.inner}
    profile, budget = Profile({}, set(), elapsed[-1]), FREE_RUNS
    behind: dict[Node, Runs] = {}
    coarse: set[Node] = set()
    for position, node in enumerate(order):
        operands = dict.fromkeys(node.operands + node.inner)
        gathered = [(position, position + 1)]
        for operand in operands:
            budget += RUNS_PER_OPERAND
            if len(behind[operand]) > budget:
                behind[operand] = _fewer(behind[operand], elapsed)
                coarse.add(operand)
            budget -= len(behind[operand])
            gathered += behind.pop(operand) if last_reader[operand] is node else behind[operand]
        if not coarse.isdisjoint(operands):
            coarse.add(node)
            profile.bounds.add(node)
        runs = _joined(gathered)
        if node in last_reader:
            behind[node] = runs
        profile.totals[node] = sum([elapsed[end] - elapsed[start] for start, end in runs])
    return profile


def _depth_first(roots: list[Node]) -> list[Node]:
    """Operands before their op, the deepest first: a loop's state then lies in one run, with its logging after it."""
    depths: dict[Node, int] = {}
    for node in ancestry(roots):
        depths[node] = 1 + max(map(depths.__getitem__, node.operands + node.inner), default=0)
    order: dict[Node, None] = {}
    opened: set[Node] = set()
    stack = sorted(roots, key=depths.__getitem__)
    while stack:
        if (node := stack[-1]) in opened:
            order.setdefault(stack.pop())
        else:
            opened.add(node)
            stack += sorted(node.operands + node.inner, key=depths.__getitem__)
    return list(order)


def _joined(runs: Runs) -> Runs:
    runs.sort()
    joined = []
    first, last = runs[0]
    for start, end in runs:
        if start > last:
            joined.append((first, last))
            first, last = start, end
        elif end > last:
            last = end
    joined.append((first, last))
    return joined


def _fewer(runs: Runs, elapsed: list[float]) -> Runs:
    """Keep the gaps that hold the most time, and close the others."""
    gaps = [(end, start) for (_, end), (start, _) in pairwise(runs)]
    kept = sorted(sorted(gaps, key=lambda gap: elapsed[gap[0]] - elapsed[gap[1]])[: RUNS_PER_OPERAND // 2])
    return list(zip([runs[0][0], *(end for _, end in kept)], [*(start for start, _ in kept), runs[-1][1]], strict=True))
