"""Walking a model's graph. A weight is read when a node first needs it, and each value is let go after its last use."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from nandebug.frameworks.onnx import ModelError, weights
from nandebug.frameworks.onnx.catalog import op_name
from nandebug.frameworks.onnx.control import RUN_BY_US, Step
from nandebug.frameworks.onnx.flows import Call
from nandebug.frameworks.onnx.kernels import Kernels
from nandebug.graph import Site
from nandebug.recording.evaluation import Evaluation, Stopped, node_of, source_of_literal
from nandebug.recording.flow import Elements

Scope = ChainMap[str, Elements]
_SHOWN_NAME = 40


@dataclass
class _Plan:
    """What is worked out once for a graph, however many passes it runs."""

    graph: onnx.GraphProto  # held, so that its id stays its own
    stored: dict[str, weights.Stored]
    sites: list[Site] = field(default_factory=list)
    reads: list[list[str]] = field(default_factory=list)
    last_read: dict[str, int] = field(default_factory=dict)
    fixed: dict[str, Elements] = field(default_factory=dict)  # an inner graph's weights and constants


def _inner_graphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH)


def _stored(graph: onnx.GraphProto) -> dict[str, weights.Stored]:
    dense: dict[str, weights.Stored] = {each.name: each for each in graph.initializer}
    return dense | {each.values.name: each for each in graph.sparse_initializer}


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its inner graphs take from around them."""
    names = list(node.input)
    for graph in _inner_graphs(node):
        own = {*_stored(graph), *(each.name for each in graph.input), *(n for each in graph.node for n in each.output)}
        used = [*(name for each in graph.node for name in _reads(each)), *(each.name for each in graph.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def _short(names: Any) -> str:
    return ", ".join(name if len(name) <= _SHOWN_NAME else f"...{name[3 - _SHOWN_NAME :]}" for name in names if name)


class Interpreter:
    def __init__(self, model: onnx.ModelProto, path: Path, evaluation: Evaluation) -> None:
        self._file, self._path = str(path), path
        self._evaluation = evaluation
        self._kernels = Kernels(model)
        self._opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=1)
        self._plans: dict[int, _Plan] = {}

    def site(self, what: str, source: str = "", start: int = 0) -> Site:
        return Site(self._file, 0, what, source, start, len(source), framework="onnx")

    def run(self, graph: onnx.GraphProto, scope: Scope, within: str = "") -> list[Elements]:
        """`scope` has the graph's inputs, and behind them the values of the graphs around it."""
        plan = self._plans.get(id(graph)) or self._plans.setdefault(id(graph), self._plan(graph, within))
        for number, (node, site) in enumerate(zip(graph.node, plan.sites, strict=True)):
            read = {name: self._value(name, plan, scope) for name in plan.reads[number]}
            if node.op_type == "Constant":
                made = [plan.fixed.get(node.output[0]) or self._constant(node, site)]
                plan.fixed.update({node.output[0]: made[0]} if within else {})
            else:
                made = self._run_node(node, site, read, scope)
            named = node.output if len(made) == len(node.output) else filter(None, node.output)
            scope.update(zip(named, made, strict=True))
            for name in (*read, *node.output):
                if plan.last_read.get(name, number) == number:
                    scope.maps[0].pop(name, None)
        return [self._value(each.name, plan, scope) for each in graph.output]

    def _plan(self, graph: onnx.GraphProto, within: str) -> _Plan:
        plan = _Plan(graph, _stored(graph))
        for number, node in enumerate(graph.node):
            target = f"{_short(node.output)} = "
            name = node.name or f"node {number}{within and f' of {within}'}"
            plan.sites.append(self.site(name, f"{target}{node.op_type}({_short(node.input)})", len(target)))
            plan.reads.append(_reads(node))
            plan.last_read.update(dict.fromkeys(plan.reads[-1], number))
        plan.last_read.update(dict.fromkeys((each.name for each in graph.output), len(graph.node)))
        return plan

    def _value(self, name: str, plan: _Plan, scope: Scope) -> Elements:
        if name in plan.stored and name not in scope.maps[0]:
            scope[name] = plan.fixed.get(name) or self._initializer(name, plan.stored[name])
            plan.fixed.update({name: scope[name]} if len(scope.maps) > 1 else {})
        if name not in scope:
            raise ModelError(f"{self._file} is not a valid model: `{name}` is read before any node has made it")
        return scope[name]

    def _initializer(self, name: str, tensor: weights.Stored) -> Elements:
        try:
            array = weights.array_of(tensor, self._path)
        except (ValueError, TypeError, LookupError, onnx.checker.ValidationError) as error:
            raise ModelError(f"{self._file}: its initializer `{name}` cannot be read: {error}") from error
        source = weights.source_of_initializer(array)
        return self._evaluation.input(array, self.site(f"initializer {name}"), name, source)

    def _constant(self, node: onnx.NodeProto, site: Site) -> Elements:
        try:
            array = weights.constant_of(node, self._path)
        except (ValueError, TypeError, LookupError, onnx.checker.ValidationError) as error:
            raise Stopped(site, [], f"{site.function} cannot be read: {error}") from error
        return self._evaluation.input(array, site, node.output[0], source_of_literal(array))

    def _run_node(self, node: onnx.NodeProto, site: Site, read: dict[str, Elements], scope: Scope) -> list[Elements]:
        operands = [read[name] for name in node.input if name]
        call, op = Call(node, operands, self._kernels, self._opset), op_name(node.op_type)

        def run_graph(graph: onnx.GraphProto, inputs: list[Elements]) -> list[Elements]:
            given = dict(zip((each.name for each in graph.input), inputs, strict=True))
            return self.run(graph, scope.new_child(given), site.function)

        try:
            if node.op_type in RUN_BY_US:
                captured = [value for name, value in read.items() if name not in node.input]
                return RUN_BY_US[node.op_type](Step(call, op, site, self._evaluation, captured, run_graph))
            outputs = self._kernels.run(node, [each.values for each in operands])
        except ModelError:
            raise
        except (ValueError, TypeError, LookupError) as error:
            raise Stopped(site, operands, f"{site.function} cannot run: {error}") from error
        names = [name for name in node.output if name]
        if node.op_type == "ConstantOfShape":
            filled = self._evaluation.op("full", operands, outputs[0], site, source="constant")
            node_of(filled).name = names[0]
            return [filled]
        return self._evaluation.computed(op, operands, outputs, site, partial(call.follow, outputs), names)
