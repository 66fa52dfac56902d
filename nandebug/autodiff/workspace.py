"""The graph of a derivative, while it is being built."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from nandebug.autodiff.forward import Forward
from nandebug.autodiff.value import Value
from nandebug.graph import Graph, Node, Site
from nandebug.graph.values import Array
from nandebug.recording import flow
from nandebug.recording.builder import Builder, FlowFor
from nandebug.recording.flow import Elements
from nandebug.recording.scan import is_inexact
from nandebug.recording.tracer import note_unselected

_NOWHERE = Site("<unknown>", 0, "<unknown>")


class Workspace:
    def __init__(self, graph: Graph) -> None:
        self._source = graph
        self.forward = Forward(graph)
        self.builder = Builder()
        self.builder.recorder.next_id = graph.nodes[-1].id + 1
        self._sites: dict[tuple[Site | None, str, int], Site] = {}
        self._constants: dict[object, Value] = {}
        self._counted = np.arange(0)
        self.begin(graph.nodes[-1])

    def begin(self, node: Node) -> None:
        """The ops that follow are parts of this node's derivative."""
        self._node, self._parts = node, 0

    def _next_site(self) -> Site:
        """Each part has a site of its own, so that the passes of a loop are compared like with like."""
        node = self._node
        self._parts += 1
        key = node.site, node.op, self._parts
        if key not in self._sites:
            changes = {"framework": "nandebug", "phase": "backward", "derivative": node.op, "target": None}
            self._sites[key] = replace(node.site or _NOWHERE, **changes)
        return self._sites[key]

    def of(self, node: Node) -> Value:
        return Value(self, node.shape, node=node)

    def value(self, given: Any) -> Value:
        """Numbers take the type of the op that is being differentiated, as Python's own do in NumPy."""
        if isinstance(given, Value):
            return given
        key = (given or repr(given), self._node.number_type) if type(given) in (int, float) else None
        value = self._constants.get(key)
        if value is None:
            array = np.asarray(given, self._node.number_type)
            value = Value(self, array.shape, array=array)
            if key and np.isfinite(array):
                self._constants[key] = value
        return value

    def elements_of(self, value: Value) -> Elements:
        array = value.array
        if value.node is None:
            return self.builder.input(array, None if np.isfinite(array).all() else self._node.site, source="constant")
        if not is_inexact(array.dtype):
            return Elements(array.astype(self._node.dtype), value.shape, node=value.node)
        return Elements(array, value.shape, self.forward.taint_of(value.node), value.node)

    def given(self, array: Array, name: str) -> Value:
        return self.holding(self.builder.input(array, self._node.site, name))

    def holding(self, elements: Elements) -> Value:
        return Value(self, elements.shape, node=elements.node, array=elements.values, elements=elements)

    def op(self, op: str, operands: Sequence[Value], array: Any, followed: FlowFor | None) -> Value:
        elements = self.builder.op(op, [operand.elements for operand in operands], array, self._next_site(), followed)
        if elements.taint and elements.node:
            for origin in self.builder.made:
                origin.iteration = int((self._node.params or {}).get("pass", 1))
            note_unselected(elements.node)
        return self.holding(elements)

    def pointwise(self, op: str, array: Any, operands: Sequence[Value]) -> Value:
        return self.op(op, operands, array, lambda: flow.elementwise([each.elements for each in operands], array.ndim))

    def positions(self, start: int, size: int) -> Array:
        """`np.arange(start, start + size)` at no cost, so that taking one element of a large array takes no time."""
        if self._counted.size < start + size:
            self._counted = np.arange(2 * (start + size) if start > 1 else start + size)
            self._counted.flags.writeable = False
        return self._counted[start : start + size]

    def output(self, derivative: Value | None, like: Node, name: str) -> None:
        """A node of its own, so that two equal gradients are two outputs. None is a zero."""
        if derivative is None:
            value = self.op("zeros", [], np.zeros(like.shape, like.dtype), None)
        else:
            copy = np.array(derivative.array, like.dtype, order="C")
            value = self.pointwise("copy" if copy.dtype == derivative.array.dtype else "astype", copy, [derivative])
        assert value.node is not None
        value.node.name, value.node.named_by_user = name, True
        value.node.kept = value.array[()]  # whatever is left of the budget
        self.builder.result(value.elements)

    def graph(self) -> Graph:
        graph = self.builder.graph()
        graph.unchecked, graph.complete = list(self._source.unchecked), self._source.complete
        graph.rank = graph.ranks = None
        return graph
