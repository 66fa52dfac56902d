"""What a derivative needs to know of a node besides its operands' values, as strict JSON in `Node.params`.

Only a recording that keeps values has these. docs/derivatives.md lists the keys.
"""

import ast
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import FrameType, MethodWrapperType
from typing import Any

import numpy as np

from nandebug.frameworks.numpy import feeders
from nandebug.frameworks.numpy.calls import Call
from nandebug.frameworks.numpy.memory import Entry, Held, Memory, root_of
from nandebug.frameworks.numpy.values import ARRAY, FLOAT, SEQUENCE, SORTS, plain
from nandebug.graph import Node, Site
from nandebug.recording.frames import point_of, user_frames
from nandebug.recording.places import callee_of, place_of
from nandebug.recording.recorder import Recorder
from nandebug.recording.scan import is_inexact

_FROM_NOWHERE = ("input", "zeros", "empty", "empty_like")
_LONG_LIST = 64
_DEEPEST = 8  # lists within lists; a list may hold itself
_BYTES_A_NUMBER = 32  # a Python float, and its place in a list
_UNKNOWN = {"unknown": True}


class Params:
    def __init__(self, recorder: Recorder, memory: Memory) -> None:
        self._recorder = recorder
        self._memory = memory
        self._blocks = itertools.count()
        self._feeders = feeders.Feeders(recorder, memory, self._block)

    def note_layout(self, node: Node, value: Any) -> None:
        """Where the value's elements lie in their block of memory, which is all that links `x.T` to `x`."""
        if not is_inexact(node.dtype):
            return
        if type(value) is float and node.op == "input":
            _set(node, "python", True)
        if SORTS[type(value)] is not ARRAY:
            return
        array = plain(value)
        offset = 0 if array.base is None else _address(array) - _address(plain(root_of(value)))
        if offset or not array.flags.c_contiguous:
            _set(node, "layout", [offset, *array.strides])
        if node.op in _FROM_NOWHERE or node.op in ("view", "update"):
            _set(node, "block", self._block(value))

    def note_call(self, node: Node, call: Call, holders: Sequence[Entry | Held]) -> None:
        """Which function made the node, and from which arguments."""
        places = {operand: position for position, operand in enumerate(node.operands)}
        operands = {
            id(value): places[holder.node]
            for value, holder in zip(call.values, holders, strict=True)
            if holder.node.op != "constant" and type(value) is not int
        }
        if any(map(_is_unexplained, node.operands)) or any(map(_has_float, (*call.args, *call.kwargs.values()))):
            frame, positional, keywords = feeders.written_arguments(call.frame, len(call.args))
            for argument, source in zip(call.args, positional, strict=False):
                self._look_behind(argument, source, frame, node, operands)
            for name in keywords.keys() & call.kwargs.keys():
                self._look_behind(call.kwargs[name], keywords[name], frame, node, operands)
        if not operands or not (node.dtype is None or is_inexact(node.dtype)):
            return
        _set(node, "function", sys.intern(_function_name(call)))
        _set(node, "args", [self._encoded(arg, operands, node) for arg in call.args])
        if call.kwargs:
            _set(node, "kwargs", {name: self._encoded(arg, operands, node) for name, arg in call.kwargs.items()})
        passes = self._recorder.passes.get(node.site)
        if passes and passes.count > 1 and call.place.direct:
            _set(node, "pass", passes.count)
        if not node.shape and call.place.direct and (variable := _returned_to(call.place.site, call.frame)):
            _set(node, "returned_to", variable)

    def note_input(self, node: Node, value: Any, frame: FrameType | None) -> None:
        """For a value that no hook saw made, and that the user's variable `node.name` holds."""
        user = next(user_frames(frame), None)
        if node.name and user and _is_unexplained(node):
            _set(node, "fed", self._feeders.of_variable(value, node.site, user, node.name))

    def note_named(self, node: Node, value: Any, frame: FrameType) -> None:
        """For the argument of `nandebug.name`."""
        frame, positional, _ = feeders.written_arguments(frame, 2)
        if positional and _is_unexplained(node):
            _set(node, "fed", self._feeders.of(value, node.site, frame, positional[0]))

    def _look_behind(self, value: Any, source: Any, frame: FrameType, node: Node, operands: dict[int, int]) -> None:
        """Note what went unseen into an argument, whose expression is `source`."""
        sort = SORTS[type(value)]
        if source is None or isinstance(source, ast.Constant):
            return
        if id(value) in operands:
            if _is_unexplained(operand := node.operands[operands[id(value)]]):
                _set(operand, "fed", self._feeders.of(value, node.site, frame, source))
        elif sort is SEQUENCE and isinstance(source, ast.List | ast.Tuple) and len(source.elts) == len(value):
            for item, element in zip(value, source.elts, strict=True):
                self._look_behind(item, element, frame, node, operands)
        elif sort is FLOAT or sort is SEQUENCE:
            leaves = list(itertools.islice(_leaves(value), _LONG_LIST))
            if known := [leaf for leaf in leaves if id(leaf) in operands]:
                self._look_behind(known[0], source, frame, node, operands)
            elif float in map(type, leaves) and (found := self._feeders.of(value, node.site, frame, source)):
                _set(node, "fed", [*(node.params or {}).get("fed", ()), *found])

    def _block(self, array: Any) -> int:
        entry = self._memory.entry_for(array)
        root = entry.root or entry
        if not hasattr(root, "serial"):
            root.serial = next(self._blocks)
        return root.serial

    def _encoded(self, value: Any, operands: dict[int, int], node: Node, depth: int = 0) -> Any:
        cls = type(value)
        if id(value) in operands:
            return _operand(operands[id(value)])
        if value is None or cls is bool or (cls is int and abs(value) < 1 << 63):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if cls is str:
            return value if value.isascii() and len(value) < 1000 else _UNKNOWN
        if cls is list or cls is tuple:
            if depth > _DEEPEST or (
                len(value) > _LONG_LIST and not self._recorder.affords(node, _BYTES_A_NUMBER * len(value))
            ):
                return _UNKNOWN
            items = [self._encoded(item, operands, node, depth + 1) for item in value]
            return items if cls is list else {"tuple": items}
        if cls is slice or cls is range:
            ends = [self._encoded(end, operands, node) for end in (value.start, value.stop, value.step)]
            return {cls.__name__: ends}
        if value is ...:
            return {"ellipsis": True}
        if issubclass(cls, np.integer | np.bool_ | np.float16 | np.float32 | np.float64):
            return self._encoded(np.generic.item(value), {}, node)
        # The node's own dtype says what a type asked for.
        return {"type": True} if issubclass(cls, type | np.dtype) else _UNKNOWN


def _set(node: Node, key: str, value: Any) -> None:
    if node.params is None:
        node.params = {}
    node.params[key] = value


@lru_cache(maxsize=64)
def _operand(position: int) -> dict[str, int]:
    """Shared between nodes, since a long recording has little else in its params."""
    return {"operand": position}


def _is_unexplained(node: Node) -> bool:
    """Zeros that are still zeros came from nowhere. Anything else that has not been looked behind may have."""
    written = node.op in _FROM_NOWHERE and (node.op != "zeros" or node.norm != 0)
    return written and is_inexact(node.dtype) and "fed" not in (node.params or ())


def _returned_to(site: Site, frame: FrameType) -> str | None:
    """`loss` in `loss = objective(w)`, for the op whose value `objective` returns."""
    frames = itertools.islice(user_frames(frame), 1, None)
    while _is_returned(site):
        caller = next(frames, None)
        place = caller and place_of(caller, point_of(caller))
        if place is None or callee_of(place.site) != site.function:
            break
        if place.site.target:
            return place.site.target
        site = place.site
    return None


@lru_cache(maxsize=4096)
def _is_returned(site: Site) -> bool:
    around = site.source[: site.start].strip(), site.source[site.end :].partition("#")[0].strip()
    return around in (("return", ""), ("return float(", ")"), ("return", ".item()"))


def _has_float(argument: Any) -> bool:
    if type(argument) is list or type(argument) is tuple:
        return float in map(type, itertools.islice(_leaves(argument), _LONG_LIST))
    return type(argument) is float


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if SORTS[type(value)] is not SEQUENCE or depth > _DEEPEST:
        yield value
        return
    for item in value:
        yield from _leaves(item, depth + 1)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _function_name(call: Call) -> str:
    """Functions of one name may differ: `np.trace` and `np.linalg.trace` take other axes."""
    function: Any = call.function
    op = call.op
    if isinstance(function, np.ufunc):
        name = function.__name__
        home = "numpy" if _holds("numpy", name, function) else "scipy.special"
        name = f"{home if _holds(home, name, function) else 'other'}.{name}"
        return name if op.ufunc_method == "__call__" else f"{name}.{op.ufunc_method}"
    if type(function) is MethodWrapperType:
        function = function.__self__  # see `callable_twin`
    if not hasattr(function, "__objclass__"):
        return f"{getattr(function, '__module__', None)}.{op.name}"
    # A scalar's operators take the arguments of the ufuncs of their names.
    return f"numpy.{op.name}" if op.numbers else f"numpy.ndarray.{op.name}"


def _holds(module: str, name: str, function: Any) -> bool:
    return module in sys.modules and vars(sys.modules[module]).get(name) is function
