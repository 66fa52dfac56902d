"""The common case, in as few steps as it can take: known clean operands, and one clean output.

Anything else is declined, and goes through `Observer` and `Write`, which would give the same graph here too.
"""

from math import inf
from typing import Any

import numpy as np

from nandebug.frameworks.numpy.calls import Action, Op
from nandebug.frameworks.numpy.inputs import Inputs
from nandebug.frameworks.numpy.memory import Entry, Memory
from nandebug.graph import Node, Site
from nandebug.recording.recorder import Recorder
from nandebug.recording.scan import SCANNERS, SMALL, UNMEASURED

_ndarray, _float64, _bool = np.ndarray, np.float64, np.bool_
_getitem, _asarray = np.ndarray.__getitem__, np.asarray
_SETTINGS = {slice, int, bool, str, type, type(None), type(...)}
_SCALARS = {np.float32, np.float64, np.int64, np.int32, np.bool_, np.complex128}
_ASSIGN = Action.ASSIGN


class Shortcut:
    def __init__(self, recorder: Recorder, memory: Memory, inputs: Inputs) -> None:
        self._recorder = recorder
        self._memory = memory
        self._inputs = inputs

    def operands(self, op: Op, args: tuple[Any, ...], site: Site) -> list[Node] | None:
        """Before the op runs."""
        memory = self._memory
        nodes = []
        for arg in args:
            cls = type(arg)
            if cls is _ndarray:
                entry = memory.arrays.get(id(arg))
                if entry is None or entry() is not arg or entry.basis is not (entry.root or entry).state:
                    root = self._clean_root(arg)
                    if root is None or root.state is None:
                        return None
                    node = self._add("view", (root.state,), arg, site)
                    if arg.size == root().size:
                        node.norm = root.state.norm
                    node.view_of = 0
                    memory.new_view(arg, root, node)
                else:
                    node = entry.node
            elif cls is float or (cls is int and op.numbers):
                if arg - arg != 0:
                    return None
                node = self._inputs.constant(arg).node
            elif cls in _SCALARS and (held := memory.scalars.get(id(arg))) is not None:
                node = held.node
            elif cls in _SETTINGS or (cls is tuple and _SETTINGS.issuperset(map(type, arg))):
                continue
            else:
                return None
            if node.origins or node.nans is None:
                return None
            nodes.append(node)
        return nodes

    def _clean_root(self, view: Any) -> Entry | None:
        base = view.base
        root = self._memory.arrays.get(id(base))
        if root is None or base is None or root() is not base or root.root or root.shadow or base.dtype != view.dtype:
            return None
        return root if root.state is not None and root.state.nans == 0 and SCANNERS[view.dtype.type] else None

    def _add(self, op: str, operands: tuple[Node, ...], value: Any, site: Site) -> Node:
        return self._recorder.add(op, operands, value.shape, value.dtype.type, site)

    def returned(
        self, op: Op, args: tuple[Any, ...], nodes: list[Node], result: Any, site: Site, seconds: float
    ) -> bool:
        cls, memory, root = type(result), self._memory, None
        norm: float | None = UNMEASURED
        if cls is _ndarray:
            if args and result is args[0]:
                return True
            if result.base is not None and not (args and (root := self._clean_root(result))):
                return False
            scanner = SCANNERS[result.dtype.type]
            if scanner is None or (root and type(args[0]) is not _ndarray) or memory.find(result):
                return False
            if root is None or result.size <= SMALL:
                norm = scanner(result)
        elif cls is _float64:
            norm = float.__abs__(result)
        elif cls in _SCALARS:
            norm = abs(result.item())
        else:
            return False
        if norm is None or not norm < inf:
            return False
        operands = tuple(nodes)
        node = self._recorder.add_op(op.name, operands, result.shape, result.dtype.type, site, seconds, norm)
        if cls is not _ndarray:
            memory.hold(result, node)
        elif root is None:
            memory.new_root(result, node)
        else:
            node.view_of = 0
            memory.new_view(result, root, node)
        return True

    def target(self, op: Op, args: tuple[Any, ...]) -> Entry | None:
        """Of an op that writes: `x += y` or `x[key] = y`, where no element of the block is bad."""
        if op.action is _ASSIGN:
            suits = op.name == "setitem" and type(args[1]) is not _ndarray
        else:
            suits = op.inputs is not None and len(args) == op.inputs + 1 and args[0] is args[-1]
        entry = self._memory.find(args[0]) if suits and type(args[0]) is _ndarray else None
        return entry if entry and not (entry.root or entry).shadow and entry.node.number_type else None

    def wrote(self, op: Op, args: tuple[Any, ...], nodes: list[Node], site: Site, seconds: float) -> Node | None:
        target = args[0]
        scanner = SCANNERS[target.dtype.type]
        assert scanner is not None
        norm: float | None = UNMEASURED
        if op.action is not _ASSIGN:
            norm = scanner(target)
            del nodes[-1]
        elif nodes[-1].number_type is not target.dtype.type or len(nodes) == 1:
            # The cast may have overflowed.
            norm = None if scanner(_asarray(_getitem(target, args[1]))) is None else norm
        if norm is None:
            return None
        node = self._recorder.add_op(op.name, tuple(nodes), target.shape, target.dtype.type, site, seconds, norm)
        node.destroys = 0
        return node
