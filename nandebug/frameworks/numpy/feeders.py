"""Which recorded values went into one that code we cannot see made, as `math.exp(s)` or a compiled function does.

A derivative would miss that path without a word. The source is read back from the argument, through the variables
that it mentions, as far as values that have nodes.
"""

import ast
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from nandebug.frameworks.numpy.memory import Memory
from nandebug.frameworks.numpy.values import ARRAY, FLOAT, INT, SCALAR, SEQUENCE, SORTS, plain
from nandebug.graph import Site
from nandebug.recording import syntax
from nandebug.recording.frames import Role, code_of, is_user_file, point_of
from nandebug.recording.recorder import Recorder
from nandebug.recording.scan import is_inexact
from nandebug.recording.variables import Variables, contents

Feeder = dict[str, int]  # {"node": id}, or {"block": serial} for an array that no op has read yet
Step = tuple[FrameType, ast.AST]  # an expression, and the frame in which its names are looked up

# These do not vary smoothly with an array's elements.
_FLAT_ATTRIBUTES = {"shape", "size", "ndim", "dtype", "itemsize", "nbytes"}
_FLAT_CALLS = {"len", "int", "bool", "range", "print", "shape", "size", "ndim", "zeros_like", "ones_like", "empty_like"}
_OPS = ast.Call, ast.BinOp, ast.AugAssign, ast.UnaryOp, ast.Subscript, ast.Compare
_MAX_STEPS = 50
_MAX_ITEMS = 64


class Feeders:
    def __init__(self, recorder: Recorder, memory: Memory, block: Callable[[Any], int]) -> None:
        self._recorder = recorder
        self._memory = memory
        self._block = block
        self._visits: dict[tuple[Site | None, ast.AST, str], int] = {}  # the last pass that looked behind a variable

    def of(self, value: Any, site: Site | None, frame: FrameType, source: ast.AST) -> list[Feeder]:
        """`source` is the expression that gave the value to the op at `site`."""
        found = self._search(value, site, [(frame, source)])
        return [] if found and type(value) is float and _is_spelled_out(value, frame) else found

    def of_variable(self, value: Any, site: Site | None, frame: FrameType, name: str) -> list[Feeder]:
        use = _running(frame)
        return self._search(value, site, self._behind(site, frame, use, name, value)) if use else []

    def _search(self, value: Any, site: Site | None, pending: list[Step]) -> list[Feeder]:
        found: list[Feeder] = []
        for frame, expression in itertools.islice(pending, _MAX_STEPS):
            with Variables(frame) as variables:
                named = {name: variables.get(name) for name in _mentioned(expression, variables)}
            fed = {name: self._feeders_in(other, value) for name, other in named.items()}
            if any(map(any, fed.values())) and (holders := _holders_of(value, named, expression)):
                # As in `w, b = params`: it was only taken out, and its neighbours did not go into it.
                fed = {name: [] for name in holders}
            for name, feeders in fed.items():
                found += [feeder for feeder in feeders if feeder and feeder not in found]
                is_recorded = feeders and all(feeder and "node" in feeder for feeder in feeders)
                if not is_recorded and SORTS[type(named[name])] is not INT:
                    steps = self._behind(site, frame, expression, name, named[name])
                    pending += [step for step in steps if step not in pending]
        # `x.T` is linked to `x` by its layout.
        own = self._feeder(value) if found else None
        return [feeder for feeder in found if feeder != own]

    def _behind(self, site: Site | None, frame: FrameType, use: Any, name: str, value: Any) -> list[Step]:
        """The expressions that gave the variable its value while the recording ran."""
        passes = self._recorder.passes.get(site)
        now = passes.count if passes else 0
        # The end of a loop's body made it only if the pass before had such a value too.
        carried = self._visits.get((site, use, name)) == now - 1
        self._visits[site, use, name] = now
        entry = self._memory.find(value)
        is_buffer = entry is not None and (entry.root or entry).born is not None
        writers, is_parameter = _writers(frame.f_code.co_filename, use, name, carried, is_buffer)
        passed = _passed_as(frame, name) if is_parameter and SORTS[type(value)] <= SEQUENCE else None
        return [*((frame, writer) for writer in writers), *([passed] if passed else [])]

    def _feeders_in(self, variable: Any, value: Any) -> list[Feeder | None]:
        items = variable[:_MAX_ITEMS] if SORTS[type(variable)] is SEQUENCE else [variable]
        return [None if item is value else self._feeder(item) for item in items]

    def _feeder(self, value: Any) -> Feeder | None:
        sort = SORTS[type(value)]
        if sort is ARRAY and is_inexact(plain(value).dtype):
            entry = self._memory.entry_for(value)
            state = (entry.root or entry).state
            return {"node": state.id} if state else {"block": self._block(value)}
        held = self._memory.scalars.get(id(value)) if sort in (SCALAR, FLOAT) else None
        return {"node": held.node.id} if held else None


def _is_spelled_out(number: float, frame: FrameType | None) -> bool:
    """The source shows every branch that may have made a number, but a literal came from none of them."""
    while frame is not None and not any(number is constant for constant in frame.f_code.co_consts):
        frame = frame.f_back
    return frame is not None or not math.isfinite(number)


def _holders_of(value: Any, named: dict[str, Any], expression: ast.AST) -> list[str]:
    """The variables that the expression took the value from. In `x = kernel(x, w)`, `x` has it only now."""
    computes = any(isinstance(part, ast.Call) for part in ast.walk(expression))
    inside = [name for name, other in named.items() if any(item is value for item in contents([other], tables=False))]
    return [name for name in inside if not (computes and named[name] is value)]


def _passed_as(frame: FrameType, name: str) -> Step | None:
    caller = frame.f_back
    if caller is None or not isinstance(call := _running(caller), ast.Call) or not _calls(caller, call, frame.f_code):
        return None
    parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    positional = parameters[parameters[:1] in (("self",), ("cls",)) :]
    given = dict(zip(positional, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
    return (caller, given[name]) if name in given else None


def _calls(caller: FrameType, call: ast.Call, code: CodeType) -> bool:
    """Directly, and not as `map(f, xs)` does."""
    with Variables(caller) as variables:
        callee = variables.get(syntax.dotted(call.func) or "")
    return type(callee) is FunctionType and callee.__code__ is code


@lru_cache(maxsize=4096)
def _writers(file: str, use: Any, name: str, carried: bool, is_buffer: bool) -> tuple[list[ast.AST], bool]:
    """Back to an assignment that must have run; and whether there is none, so that a caller may have passed it."""
    path = syntax.statements_around(file, use.lineno, use.col_offset)
    scope: ast.AST = syntax.scope_of(file, path)
    inner = path[path.index(scope) + 1 :] if scope in path else path
    recording = next((statement for statement in inner if _is_recording(statement)), None)
    statements = list(syntax.statements_in(recording or scope))
    if not path or path[-1] not in statements:
        return [], False
    here = statements.index(path[-1])
    order = statements[:here][::-1]
    for loop in (each for each in inner if carried and isinstance(each, ast.For | ast.While) and each in order):
        # On a later pass, the end of the loop's body has run too.
        order[order.index(loop) : order.index(loop)] = [s for s in syntax.statements_in(loop) if s in statements[here:]]
    certain = {s for each in (scope, *inner) for block in syntax.blocks(each) if set(block) & set(path) for s in block}
    writers: list[ast.AST] = []
    for statement in order:
        written = getattr(statement, "iter", None) or getattr(statement, "value", None)
        if name in syntax.stored_names(statement):
            writers += [written] if written else []
            is_earlier = statements.index(statement) < here
            if is_earlier and statement in certain and not isinstance(statement, ast.AugAssign):
                return writers, False
        elif isinstance(statement, ast.Expr) and isinstance(written, ast.Call) and _may_fill(written, name, is_buffer):
            writers += [*written.args, *written.keywords]
    return writers, recording is None


def _may_fill(call: ast.Call, name: str, is_buffer: bool) -> bool:
    """As `terms.append(t)` and `kernel(x, out)` do, where `out` came from `np.empty` or `np.zeros`."""
    callee = syntax.dotted(call.func) or ""
    last = [*call.args[1:][-1:], *(keyword.value for keyword in call.keywords if keyword.arg == "out")]
    return callee in (f"{name}.append", f"{name}.extend") or (is_buffer and name in map(syntax.dotted, last))


def _is_recording(statement: ast.stmt) -> bool:
    return any(name.endswith("record") for name in syntax.contexts_of([statement]))


def _mentioned(node: ast.AST, variables: Variables | None) -> Iterator[str]:
    """The variables whose numbers go into the expression."""
    if isinstance(node, ast.Compare) or (isinstance(node, ast.Attribute) and node.attr in _FLAT_ATTRIBUTES):
        return
    if isinstance(node, ast.Call):
        callee = syntax.dotted(node.func) or ""
        if callee.rpartition(".")[2] in _FLAT_CALLS or (variables and _ignores_numbers(variables.get(callee))):
            return
    if isinstance(node, ast.Name | ast.Attribute) and (name := syntax.dotted(node)):
        yield name
    for child in [node.value] if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node):
        yield from _mentioned(child, variables)


def _ignores_numbers(function: Any) -> bool:
    """A function of the user's, such as `noise_like(x)`, that looks at no more than its arguments' shapes."""
    return type(function) is FunctionType and _reads_no_parameter(function.__code__)


@lru_cache(maxsize=1024)
def _reads_no_parameter(code: CodeType) -> bool:
    path = syntax.statements_around(code.co_filename, code.co_firstlineno) if is_user_file(code.co_filename) else []
    definition = next((s for s in path if isinstance(s, ast.FunctionDef) and s.name == code.co_name), None)
    if definition is None:
        return False
    parameters = {part.arg for part in ast.walk(definition.args) if isinstance(part, ast.arg)} - {"self"}
    return parameters.isdisjoint(name for statement in definition.body for name in _mentioned(statement, None))


def _running(frame: FrameType) -> ast.AST | None:
    """The expression that the frame is evaluating, or the assignment that it is making."""
    places = point_of(frame).places
    if _running not in places:
        positions = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        places[_running] = _part_at(frame.f_code.co_filename, *(position or 0 for position in positions))
    return places[_running]  # type: ignore[no-any-return]


def _part_at(file: str, line: int, last_line: int, start: int, end: int) -> ast.AST | None:
    path = syntax.statements_around(file, line, start)
    parts = [part for part in (path[-1], *syntax.own_parts(path[-1])) if isinstance(part, _OPS)] if path else []
    for part in reversed(parts):
        # A method call over several lines is placed at its last part, so its start may be later than the source's.
        ends_here = (part.end_lineno, part.end_col_offset) == (last_line, end)
        if ends_here and (part.lineno, part.col_offset) <= (line, start):
            return path[-1] if isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store) else part
    return None


def written_arguments(frame: FrameType, count: int) -> tuple[FrameType, Sequence[Any], dict[Any, ast.expr]]:
    """The frame that called a hook with `count` positional arguments, and the source of these and of its keywords."""
    while code_of(frame).role is Role.HIDDEN and frame.f_back:
        frame = frame.f_back
    match _running(frame):
        case ast.Call(func=function, args=arguments, keywords=keywords):
            if isinstance(function, ast.Attribute) and count == len(arguments) + 1:
                arguments = [function.value, *arguments]
            if count == len(arguments):
                return frame, arguments, {keyword.arg: keyword.value for keyword in keywords}
        case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right) if count > 1:
            return frame, [left, right], {}
        case ast.UnaryOp(operand=operand) | ast.Subscript(value=operand):
            return frame, [operand], {}
        case ast.Assign(targets=[ast.Subscript(value=target)], value=value):
            return frame, [target, None, value], {}
    return frame, [], {}
