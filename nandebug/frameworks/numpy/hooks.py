"""The function that stands in for each NumPy op: it runs the op exactly as called, and tells the observers."""

import contextlib
import enum
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from types import FrameType
from typing import Any

import numpy as np

from nandebug.frameworks.numpy.calls import Action, Call, Foreign, Op, targets_of, values_of
from nandebug.frameworks.numpy.observer import Observer
from nandebug.frameworks.numpy.values import SEQUENCE, SORTS, TABLE
from nandebug.frameworks.numpy.writes import Write
from nandebug.recording import workers
from nandebug.recording.frames import Point, hidden, point_of
from nandebug.recording.places import place_of
from nandebug.recording.scan import is_inexact


class Mode(enum.Enum):
    FREE = enum.auto()
    NESTED = enum.auto()  # inside an op that is being recorded as a whole
    OURS = enum.auto()  # the recorder's own use of NumPy


FREE, NESTED, OURS = Mode
_SKIP, _ENTER = Action.SKIP, Action.ENTER


class _Thread(threading.local):
    mode = FREE


_thread = _Thread()
_listening = workers.listening.get
_getframe = sys._getframe


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For our own work with arrays while the hooks are in place."""
    mode = _thread.mode
    try:
        _thread.mode = OURS
        yield
    finally:
        _thread.mode = mode


def make_hook(original: Any, ops: Op | Mapping[Any, Op], like: Any = None) -> Callable[..., Any]:
    """`ops` maps the first argument to its op, where one hook serves many."""
    fixed = ops if isinstance(ops, Op) else None
    by_callee = {} if isinstance(ops, Op) else ops

    @functools.wraps(like or original)
    @hidden
    def hook(*args: Any, **kwargs: Any) -> Any:
        mode = _thread.mode
        if mode is OURS:
            return original(*args, **kwargs)
        call = writes = None
        try:
            try:
                _thread.mode = OURS
                frame = _getframe(1)
                point = point_of(frame)
                op = fixed or by_callee[args[0]]
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                # No Python frame called it, or it was called wrongly, which is NumPy's to report.
                point = None
            if point is not None and mode is FREE and op.action is not _ENTER:
                observers = _listening()
                if not observers or observers[-1].closed:
                    observers = _find_observers()
                if observers and op.action is not _SKIP:
                    call = _begin(observers, op, original, args, kwargs, frame, point)
                if call is not None and call.targets:
                    writes = [guarded(observer, Write, observer, call) for observer in observers]
            _thread.mode = mode if call is None and (point is None or op.action is not _SKIP) else NESTED
            start = perf_counter()
            try:
                if point is not None and op.compiled:
                    result = point.call(original, args, kwargs)
                else:
                    result = original(*args, **kwargs)
            except BaseException as error:
                _thread.mode = OURS
                _hide_our_frames(error, 2 if point is not None and op.compiled else 1)
                if call is not None and isinstance(error, Exception):
                    for observer in observers:
                        guarded(observer, Observer.failed, observer, call)
                raise
            if call is not None and result is not NotImplemented:
                call.seconds = perf_counter() - start
                _thread.mode = OURS
                if writes is None:
                    value = args[0] if op.builds_self else result
                    for observer in observers:
                        guarded(observer, Observer.returned, observer, call, value)
                else:
                    for observer, write in zip(observers, writes, strict=True):
                        guarded(observer, Write.finish, write) if write else None
            return result
        finally:
            _thread.mode = mode

    return hook


def _find_observers() -> tuple[Observer, ...]:
    observers = workers.listeners()
    if observers:
        workers.listening.set(observers)
    elif workers.everyone:
        workers.note_stranger()
    return observers


def _hide_our_frames(error: BaseException, count: int) -> None:
    traceback = error.__traceback__
    for _ in range(count):
        traceback = traceback and traceback.tb_next
    error.__traceback__ = traceback


def guarded(observer: Observer, step: Callable[..., Any], *args: Any) -> Any:
    """A fault of ours must not become the program's."""
    with observer.lock:
        if observer.closed:
            return None
        try:
            return step(*args)
        except Exception as error:
            observer.fault(error)
            return None
        finally:
            # A frame that is held keeps its variables alive after it has returned.
            observer.inputs.frame = None
            if observer.after_op is not None:
                after_op, observer.after_op = observer.after_op, None
                after_op()


def _begin(
    observers: tuple[Observer, ...],
    op: Op,
    original: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    frame: FrameType,
    point: Point,
) -> Call | None:
    try:
        place = place_of(frame, point)
        if place is None:
            return None
        function = original
        if op.skip or op.builds_self:
            function, args = args[0], args[1:]
        elif op.reflected:
            args = args[1::-1]
        try:
            values = values_of(op, args, kwargs)
        except Foreign as foreign:
            # pandas takes over ufuncs and NumPy's Python functions. Compiled functions just convert its tables.
            if not foreign.table or not op.compiled or isinstance(function, np.ufunc) or op.name.startswith("as"):
                return None
            args = _with_arrays(args)
            values = values_of(op, args, kwargs)
        call = Call(op, function, args, kwargs, values, place, frame)
        if kwargs or op.in_place or len(args) > (op.inputs or op.out or 1):
            call.targets = targets_of(op, args, kwargs)
    except Foreign:
        return None
    except Exception as error:
        for observer in observers:
            observer.fault(error)
        return None
    return call


def _with_arrays(items: Any) -> Any:
    """Each table's numbers, got in a way that is recorded, so that they keep their history."""
    if SORTS[type(items)] is SEQUENCE:
        return type(items)(map(_with_arrays, items))
    if SORTS[type(items)] is not TABLE:
        return items
    try:
        _thread.mode = FREE
        return hidden_call(items.__array__)
    finally:
        _thread.mode = OURS


@hidden
def hidden_call(function: Callable[[], Any]) -> Any:
    return function()


for _function in (_begin, _with_arrays):
    hidden(_function)


class _Rows:
    """Iteration through `__getitem__`, where it is seen. NumPy's own iterator goes round the hook."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @hidden
    def __len__(self) -> int:
        return len(self._array)

    @hidden
    def __getitem__(self, position: int) -> Any:
        if position >= len(self._array):
            raise IndexError
        return self._array[position]


def make_iter(original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    @hidden
    def hook(array: Any) -> Any:
        if _thread.mode is FREE and type(array) is np.ndarray and array.ndim and is_inexact(array.dtype):
            for observer in workers.listeners():
                entry = observer.memory.find(array)
                if observer.recorder.keeps_values or (entry and (entry.root or entry).shadow):
                    return iter(_Rows(array))  # type: ignore[call-overload]
        try:
            return original(array)
        except TypeError as error:
            _hide_our_frames(error, 1)
            raise

    return hook


def make_resize(original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    @hidden
    def hook(*args: Any, **kwargs: Any) -> Any:
        # `args` must be the only reference that this frame holds: NumPy counts them.
        for observer in tuple(workers.everyone) if args else ():
            guarded(observer, Observer.forget, observer, args[0])
        try:
            return original(*args, **kwargs)
        except Exception as error:
            _hide_our_frames(error, 1)
            raise

    return hook


def make_test(original: Any, op: Op, like: Any) -> Callable[..., Any]:
    """For `math.isnan` and its kin, which matter only when they are given a NaN or an Inf."""
    recorded = make_hook(original, op, like)

    @hidden
    def hook(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], float | int) and not kwargs and _isfinite(args[0]):
            return original(args[0])
        try:
            return recorded(*args, **kwargs)
        except Exception as error:
            _hide_our_frames(error, 1)
            raise

    return hook


def _isfinite(number: float) -> bool:
    return abs(number) < 1e308 if isinstance(number, int) else float.__sub__(number, number) == 0
