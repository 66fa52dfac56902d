"""Hooking compiled types and functions, and putting them back. Every use of CPython's object layout is here."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import BuiltinFunctionType
from typing import Any

from nandebug.errors import UnsupportedPythonError

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TYPE_OF_OBJECT = object.__basicsize__ - _WORD
_FIRST_FIELD = object.__basicsize__ + _WORD
# Positions in PyTypeObject, in words from tp_name.
_BASICSIZE, _REPR, _NUMBER, _SEQUENCE, _MAPPING, _CALL, _STR, _FLAGS, _COMPARE, _ITER = (
    1,
    8,
    9,
    10,
    11,
    13,
    14,
    18,
    22,
    24,
)
_TABLE_WORDS = {_NUMBER: 36, _SEQUENCE: 10, _MAPPING: 3}
_IMMUTABLE, _BASETYPE, _VECTORCALL, _VALID_VERSION = 1 << 8, 1 << 10, 1 << 11, 1 << 19
_MISSING = object()


def _address(cls: type, field: int) -> int:
    return id(cls) + _FIRST_FIELD + field * _WORD


def _word(address: int) -> ctypes.c_size_t:
    return ctypes.c_size_t.from_address(address)


@cache
def _flags(cls: type) -> ctypes.c_ulong:
    if sys.implementation.name == "cpython" and _word(id(cls) + _TYPE_OF_OBJECT).value == id(type(cls)):
        flags = ctypes.c_ulong.from_address(_address(cls, _FLAGS))
        same_flags = flags.value | _VALID_VERSION == cls.__flags__ | _VALID_VERSION
        if same_flags and _word(_address(cls, _BASICSIZE)).value == cls.__basicsize__:
            return flags
    raise UnsupportedPythonError(
        f"nandebug cannot watch NumPy on this Python ({sys.implementation.name} {sys.version.split()[0]}): "
        "its type objects are not laid out as CPython's are"
    )


@cache
def _slot_areas(cls: type) -> dict[int, memoryview]:
    """The memory that `setattr` may change when it is given a special method."""
    spans = {field: (_address(cls, field), 1) for field in (_REPR, _CALL, _STR, _COMPARE, _ITER)}
    spans |= {field: (_word(_address(cls, field)).value, words) for field, words in _TABLE_WORDS.items()}
    return {
        field: memoryview((ctypes.c_ubyte * (words * _WORD)).from_address(start)).cast("B")
        for field, (start, words) in spans.items()
        if start
    }


def slot_bytes(cls: type) -> dict[int, bytes]:
    return {field: bytes(area) for field, area in _slot_areas(cls).items()}


def _assign(cls: type, attributes: Mapping[str, Any], slots: Mapping[int, bytes], bits: int) -> None:
    """`bits`: the immutable and vectorcall flags to leave it with."""
    flags = _flags(cls)
    try:
        flags.value &= ~_IMMUTABLE
        for name, value in attributes.items():
            if value is not _MISSING:
                setattr(cls, name, value)
            elif name in cls.__dict__:
                delattr(cls, name)
    finally:
        areas = _slot_areas(cls)
        for field, content in slots.items():
            areas[field][:] = content
        flags.value = flags.value & ~_VECTORCALL | bits


def _assign_builtin(cls: type, attributes: Mapping[str, Any]) -> None:
    """From Python 3.12, `setattr` cannot reach the dictionary of one of the interpreter's own types."""
    (dictionary,) = gc.get_referents(cls.__dict__)
    dictionary.update(attributes)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def callable_twin(function: Any) -> Callable[..., Any]:
    """Calls the function itself, even while it is hooked."""
    base = next(cls for cls in type(function).__mro__ if cls.__flags__ & _IMMUTABLE)
    return base.__call__.__get__(function)  # type: ignore[no-any-return]


def calling(function: Any, hook: Callable[..., Any]) -> type:
    """A subclass of the function's type whose instances call `hook`, and otherwise look the same."""
    base: type = type(function)
    namespace = {name: vars(base)[name] for name in ("__doc__", "__module__")}
    namespace |= {"__slots__": (), "__call__": staticmethod(hook)}
    if base is not BuiltinFunctionType:
        namespace["__reduce__"] = lambda self: self.__qualname__
    flags = _flags(base)
    try:
        flags.value |= _BASETYPE
        subclass = type(base.__name__, (base,), namespace)
    finally:
        flags.value &= ~_BASETYPE
    # The collector takes each instance of such a class to own a reference to it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(subclass))
    return subclass


class Patches:
    """Each change is noted before it is made, so that `undo` is right wherever Ctrl-C falls."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo.append(step)

    def set_methods(self, cls: type, hooks: Mapping[str, Any]) -> None:
        if cls.__module__ == "builtins":
            self._undo.append(partial(_assign_builtin, cls, {name: vars(cls)[name] for name in hooks}))
            _assign_builtin(cls, hooks)
            return
        bits = _flags(cls).value & (_IMMUTABLE | _VECTORCALL)
        slots = slot_bytes(cls)
        own = cls.__dict__
        self._undo.append(partial(_assign, cls, {name: own.get(name, _MISSING) for name in hooks}, slots, bits))
        # `__getitem__` and `__mul__` would also take over the sequence slots, which have other meanings.
        kept = {_SEQUENCE: slots[_SEQUENCE]} if _SEQUENCE in slots and bits & _IMMUTABLE else {}
        _assign(cls, hooks, kept, bits & ~_VECTORCALL if "__call__" in hooks else bits)

    def set_type(self, function: Any, subclass: type) -> None:
        """The function keeps its identity and hash, so it is hooked however it was imported or registered."""
        pointer = _word(id(function) + _TYPE_OF_OBJECT)
        self._undo.append(partial(setattr, pointer, "value", pointer.value))
        pointer.value = id(subclass)

    def undo(self) -> None:
        interrupt = None
        while self._undo:
            try:
                self._undo[-1]()
                with contextlib.suppress(IndexError):
                    self._undo.pop()
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt
