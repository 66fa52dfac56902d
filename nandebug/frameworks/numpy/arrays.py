"""A graph of one array that no recording made."""

from typing import Any

import numpy as np

from nandebug.frameworks.numpy.values import elements_of, is_sparse
from nandebug.graph import Graph, Node, Result, Site
from nandebug.recording import tracer
from nandebug.recording.scan import INF, NAN, is_numeric, scan


def graph_of_array(array: Any, name: str | None, site: Site | None) -> Graph:
    if is_sparse(type(array)):
        array = array if array.format in ("csr", "csc", "coo", "bsr", "dia") else array.tocoo()
        if not getattr(array, "has_canonical_format", True):
            array = array.copy()
            with np.errstate(all="ignore"):
                array.sum_duplicates()
    elif not isinstance(array, np.ndarray):
        array = np.asarray(array)
    if array.dtype == object and all(isinstance(item, int | float | np.number) for item in array.flat):
        array = array.astype(complex)
    if not is_numeric(array.dtype):
        raise TypeError(f"check_array needs numbers, and this array's type is {array.dtype}")

    elements = elements_of(array)
    node = Node(0, "input", (), elements.shape, array.dtype.type, site)
    node.name = name
    if scan(elements.values) is None:
        kinds = tracer.visible_kinds(elements)
        tracer.describe(node, elements, kinds)
        found = [
            tracer.new_origin(node, elements, kinds == kind, kind, "input")
            for kind in (NAN, INF)
            if (kinds == kind).any()
        ]
        node.origins = tuple(sorted(found, key=lambda origin: origin.index))
    graph = Graph()
    graph.nodes, graph.origins, graph.ops = [node], list(node.origins), 1
    graph.results = [Result(node, "named", site)]
    return graph
