"""What the observers do before a hooked op runs, and after."""

from types import FrameType
from typing import Any

import numpy as np

from nandebug.frameworks.faults import guarded
from nandebug.frameworks.modes import FREE, OURS, thread
from nandebug.frameworks.numpy.calls import Action, Call, Foreign, Op, targets_of, values_of
from nandebug.frameworks.numpy.memory import Entry
from nandebug.frameworks.numpy.observer import Observer
from nandebug.frameworks.numpy.shortcut import is_temporary, only_counts
from nandebug.frameworks.numpy.values import FOREIGN, JAX, SEQUENCE, SORTS, TABLE
from nandebug.frameworks.numpy.writes import Write, before_overwrite, commit
from nandebug.graph import Node, ops
from nandebug.recording.frames import Point, Role, hidden
from nandebug.recording.places import Place, place_of

_PLAIN_KEYWORDS = {"axis", "keepdims", "ddof", "dtype", "copy", "order"}
_INDEXING = (Action.INDEX, Action.ASSIGN)


class FullStep:
    __slots__ = ("_call", "_observers", "_writes")

    def __init__(self, observers: tuple[Observer, ...], call: Call, saved: dict[int, Any] | None = None) -> None:
        self._observers, self._call = observers, call
        self._writes = call.targets and [guarded(observer, Write, observer, call, saved) for observer in observers]

    def finish(self, result: Any, seconds: float) -> None:
        call = self._call
        call.seconds = seconds
        for number, observer in enumerate(self._observers):
            if not self._writes:
                guarded(observer, Observer.returned, observer, call, result)
            elif self._writes[number]:
                guarded(observer, Write.finish, self._writes[number])

    def failed(self) -> None:
        for observer in self._observers:
            guarded(observer, Observer.failed, observer, self._call)


# A step that tries the observer's `Shortcut`: the observer, the op, the function with its arguments and keywords, the
# place, the frame, the operands' nodes, and for a write its target and what was kept of that. A tuple is quick to make.
ShortStep = tuple[
    Observer, Op, Any, tuple[Any, ...], dict[str, Any], Place, FrameType, tuple[Node, ...], Entry | None, Any
]


def finish_short(step: ShortStep, result: Any, seconds: float) -> None:
    observer, op, _, args, _, place, frame, nodes, target, _ = step
    shortcut = observer.shortcut
    assert shortcut is not None
    try:
        with observer.lock:
            if observer.closed:
                return
            if target is None:
                if shortcut.returned(op, args, nodes, result, place.site, seconds):
                    return
            elif node := shortcut.wrote(op, args, nodes, place.site, seconds):
                commit(observer, target, args[0], node, place, frame)
                return
        full = in_full(step)
    except Exception as error:
        observer.fault(error)
    else:
        full.finish(result, seconds)


def in_full(step: ShortStep) -> FullStep:
    """For an output that is not clean, or a call that raised."""
    observer, op, function, args, kwargs, place, frame, _, target, saved = step
    return FullStep(
        (observer,), _call(op, function, args, kwargs, place, frame), {id(args[0]): saved} if target else {}
    )


@hidden
def begin(
    observers: tuple[Observer, ...],
    op: Op,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    frame: FrameType,
    point: Point,
) -> FullStep | ShortStep | None:
    """None if the op is not to be recorded, though the ops inside it may be."""
    try:
        observer = observers[0]
        alone = len(observers) == 1
        shortcut = observer.shortcut if alone else None
        place = point.places.get(None)
        # Seeding one `RandomState` indexes an array of integers 1,248 times.
        in_library = not place.direct if place else point.role is Role.LIBRARY
        if in_library and op.action in _INDEXING and not op.skip and alone and only_counts(observer.memory, args):
            return None
        place = place or place_of(frame, point)
        if place is None:
            return None
        if op.skip:
            function, args = args[0], args[1:]
        elif op.builds_self:
            args = args[1:]
        elif op.reflected:
            args = args[1::-1]
        if shortcut and op.short and (not kwargs or _PLAIN_KEYWORDS.issuperset(kwargs)):
            with observer.lock:
                if observer.ledger.attentive and observer.ledger.minds(place):
                    guarded(observer, observer.arrive, place, frame)
                nodes = shortcut.operands(op, args, place.site)
                if nodes is not None and not (op.in_place or len(args) > op.most_inputs):
                    return observer, op, function, args, kwargs, place, frame, nodes, None, None
                target = shortcut.target(op, args) if nodes else None
            if nodes and target:
                known = op.in_place or (op.name in ops.SELF_EVIDENT and is_temporary(target, place.site))
                saved = None if known else before_overwrite(op.name, args[0])
                return observer, op, function, args, kwargs, place, frame, nodes, target, saved
        try:
            return FullStep(observers, _call(op, function, args, kwargs, place, frame))
        except Foreign as foreign:
            # pandas takes over ufuncs and NumPy's Python functions. Compiled functions just convert its tables.
            taken_over = foreign.sort is TABLE and (isinstance(function, np.ufunc) or op.name.startswith("as"))
            if foreign.sort is FOREIGN or taken_over or not op.compiled:
                return None
        return FullStep(observers, _call(op, function, _with_arrays(args), kwargs, place, frame))
    except Foreign:
        return None
    except Exception as error:
        for observer in observers:
            observer.fault(error)
        return None


def _call(op: Op, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place, frame: FrameType) -> Call:
    call = Call(op, function, args, kwargs, values_of(op, args, kwargs), place, frame)
    if kwargs or op.in_place or len(args) > op.most_inputs:
        call.targets = targets_of(op, args, kwargs)
    return call


@hidden
def _with_arrays(items: Any) -> Any:
    """Each table's numbers, got in a way that is recorded, so that they keep their history."""
    if SORTS[type(items)] is SEQUENCE:
        return type(items)(map(_with_arrays, items))
    if SORTS[type(items)] not in (TABLE, JAX):
        return items
    try:
        thread.mode = FREE
        return items.__array__()
    finally:
        thread.mode = OURS
