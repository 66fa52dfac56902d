"""The function that stands in for each NumPy op: it runs the op exactly as called, and tells the observers."""

import functools
import sys
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from nandebug.frameworks.faults import guarded
from nandebug.frameworks.modes import FREE, NESTED, OURS, thread
from nandebug.frameworks.numpy.calls import Action, Op
from nandebug.frameworks.numpy.observer import Observer
from nandebug.frameworks.numpy.steps import begin, finish_short, in_full
from nandebug.recording import workers
from nandebug.recording.frames import CODES, hidden, hide_our_frames, point_of
from nandebug.recording.scan import is_inexact

_SKIP, _ENTER = Action.SKIP, Action.ENTER
_listening = workers.listening.get
_getframe, _codes = sys._getframe, CODES.get


def make_hook(original: Any, ops: Op | Mapping[Any, Op], like: Any = None) -> Callable[..., Any]:
    """`ops` maps the first argument to its op, where one hook serves many."""
    fixed = ops if isinstance(ops, Op) else None
    by_callee = {} if isinstance(ops, Op) else ops

    @functools.wraps(like or original)
    @hidden
    def hook(*args: Any, **kwargs: Any) -> Any:
        mode = thread.mode
        if mode is OURS:
            return original(*args, **kwargs)
        try:
            thread.mode = OURS
            run = step = None
            inside = mode
            try:
                frame = _getframe(1)
                known = _codes(id(frame.f_code))
                point = known and known.points.get(frame.f_lasti)
                if not point or point.globals is not frame.f_globals:
                    point = point_of(frame)
                op = fixed or by_callee[args[0]]
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                pass  # No Python frame called it, or it was called wrongly, which is NumPy's to report.
            else:
                run = point.call if op.compiled else None
                if mode is FREE and op.action is not _ENTER:
                    observers = _listening()
                    if not observers or observers[-1].closed:
                        observers = _find_observers()
                    if observers and op.action is not _SKIP:
                        step = begin(observers, op, original, args, kwargs, frame, point)
                    if step or op.action is _SKIP:
                        inside = NESTED
            thread.mode = inside
            start = perf_counter()
            try:
                result = run(original, args, kwargs) if run else original(*args, **kwargs)
            except BaseException as error:
                thread.mode = OURS
                hide_our_frames(error, 2 if run else 1)
                if step and isinstance(error, Exception):
                    (in_full(step) if isinstance(step, tuple) else step).failed()
                raise
            if step and result is not NotImplemented:
                seconds = perf_counter() - start
                thread.mode = OURS
                if isinstance(step, tuple):
                    finish_short(step, args[0] if op.builds_self else result, seconds)
                else:
                    step.finish(args[0] if op.builds_self else result, seconds)
            return result
        finally:
            thread.mode = mode

    return hook


def _find_observers() -> tuple[Observer, ...]:
    observers = workers.listeners()
    if observers:
        workers.listening.set(observers)
    elif workers.everyone:
        workers.note_stranger()
    return observers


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
        if thread.mode is FREE and type(array) is np.ndarray and array.ndim and is_inexact(array.dtype):
            for observer in workers.listeners():
                entry = observer.memory.find(array) or observer.memory.find(array.base)
                if observer.recorder.keeps_values or (entry and (entry.root or entry).shadow):
                    return iter(_Rows(array))
        try:
            return original(array)
        except TypeError as error:
            hide_our_frames(error, 1)
            raise

    return hook


def make_resize(original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    @hidden
    def hook(*args: Any, **kwargs: Any) -> Any:
        # `args` must be the only reference that this frame holds: NumPy counts them.
        for observer in tuple(workers.everyone) if args else ():
            guarded(observer, Observer.forget, observer, args[0])
        # From 3.14 NumPy allows only the variable's own. The others here are that of `args`, and of this very call.
        if sys.version_info >= (3, 14) and args and sys.getrefcount(args[0]) <= 3:
            kwargs["refcheck"] = False
        try:
            return original(*args, **kwargs)
        except Exception as error:
            hide_our_frames(error, 1)
            raise

    return hook


def make_number_hook(original: Any, op: Op, like: Any = None) -> Callable[..., Any]:
    """For `print`, `math.isnan` and the like, which matter only when they are given a NaN or an Inf."""
    recorded = make_hook(original, op, like)
    takes_arrays = op.action is not Action.LEAVE

    @functools.wraps(like or original)
    @hidden
    def hook(*args: Any, **kwargs: Any) -> Any:
        try:
            for arg in args:
                if _is_non_finite_float(arg) if isinstance(arg, float) else takes_arrays and type(arg) is not int:
                    if takes_arrays:
                        return recorded(*args, **kwargs)
                    if type(arg) is float:
                        # The other arguments report themselves as they are turned into text.
                        _leaving(arg)
            return original(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error, 1)
            raise

    return hook


_leaving = make_hook(lambda number: None, Op("print", action=Action.LEAVE, how="printed", compiled=False))


def _is_non_finite_float(number: float) -> bool:
    return float.__sub__(number, number) != 0
