"""What holds in every recorded graph, beyond the types of its fields. The code that reads a graph relies on it."""

import math
from functools import cache
from typing import Any

from nandebug.graph.node import Node, Origin
from nandebug.graph.pools import StoredValue
from nandebug.graph.recording import Recording
from nandebug.graph.schema import MAX_NESTING

# More than an array can have, since a sparse one stores few of them.
MAX_ELEMENTS = 2**256


def check_invariants(graph: Recording) -> None:
    """Raises `ValueError` with the first that is broken."""
    too_large = cache(lambda shape: math.prod(filter(None, shape)) > MAX_ELEMENTS)
    for node in graph.nodes:
        if lie := "has too many elements" if too_large(node.shape) else _lie_of_node(node):
            raise ValueError(f"node {node.id} {lie}")
    for number, origin in enumerate(graph.origins):
        if lie := _lie_of_origin(origin):
            raise ValueError(f"origin {number} {lie}")
    if graph.rank is not None and graph.ranks is not None and graph.rank >= graph.ranks:
        raise ValueError(f"it is rank {graph.rank} of only {graph.ranks}")


def _lie_of_node(node: Node) -> str | None:
    if (node.nans or node.infs or node.stored) and _too_many(
        max(node.nans or 0, node.infs or 0, node.stored or 0), node
    ):
        return f"counts more elements than its shape {node.shape} has"
    if node.first_bad and not _inside(node.first_bad, node.shape):
        return f"has a bad element at {list(node.first_bad)}, outside its shape {node.shape}"
    if node.destroys is not None and node.destroys >= len(node.operands):
        return "overwrites an operand that it does not have"
    if node.view_of is not None and node.view_of >= len(node.operands):
        return "is a view of an operand that it does not have"
    if node.params and _too_deep(node.params):
        return f"has params that nest deeper than {MAX_NESTING} levels, which is the limit"
    return None


def _lie_of_origin(origin: Origin) -> str | None:
    node = origin.node
    if _too_many(origin.count, node):
        return f"counts more elements than its shape {node.shape} has"
    # A position in a table is not one in the array behind it.
    if origin.index and origin.column is None and not _inside(origin.index, node.shape):
        return f"is at {list(origin.index)}, outside its shape {node.shape}"
    if origin.inf is not None and (origin.kind, origin.inf.kind) != ("nan", "inf"):
        return "names the Inf that it came from, but is not a NaN made from an Inf"
    if not node.cut and any(
        item.position is not None and item.position >= len(node.operands) for item in origin.evidence
    ):
        return "has evidence from an operand that its node does not have"
    return None


def _too_many(count: int, node: Node) -> bool:
    """A sparse array may store one position many times, and only its value shows that it is sparse."""
    return count > node.size and (not node.shape or (isinstance(node.kept, StoredValue) and not node.kept.is_sparse))


def _inside(index: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(index) == len(shape) and all(map(int.__lt__, index, shape))


def _too_deep(params: dict[str, Any]) -> bool:
    level: list[Any] = [params]
    for _ in range(MAX_NESTING):
        level = [
            item
            for nest in level
            for item in (nest.values() if isinstance(nest, dict) else nest)
            if isinstance(item, dict | list)
        ]
        if not level:
            return False
    return True
