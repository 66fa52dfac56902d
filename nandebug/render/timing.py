"""Each op's time, alone and with all that it depends on."""

from nandebug.graph import Node
from nandebug.graph.graph import ancestry


def cumulative_seconds(roots: list[Node]) -> tuple[dict[Node, float], float]:
    """And the time of everything. An op that is reached by two paths counts once."""
    nodes = ancestry(roots)
    last_use = {operand: node for node in nodes for operand in node.operands}
    behind: dict[Node, int] = {}  # a bit for each of `nodes`
    totals: dict[Node, float] = {}
    for position, node in enumerate(nodes):
        bits, total = 0, node.seconds
        for number, operand in enumerate(sorted(set(node.operands), key=totals.__getitem__, reverse=True)):
            new = behind[operand] & ~bits
            bits |= new
            if number == 0:
                total += totals[operand]
                continue
            while new:
                highest = new.bit_length() - 1
                total += nodes[highest].seconds
                new ^= 1 << highest
        for operand in set(node.operands):
            if last_use[operand] is node:
                del behind[operand]
        if node in last_use:
            behind[node] = bits | 1 << position
        totals[node] = total
    return totals, sum(node.seconds for node in nodes)
