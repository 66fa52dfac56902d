"""Python's, NumPy's and torch's state, noted so that it can be put back."""

import pickle
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType
from typing import Any

import numpy as np

from nandebug.graph.values import Array

Undo = Callable[[], object]
MAX_ARRAY_BYTES = 1 << 28
HOLDERS = (dict, list, deque, set, CellType)


class Contents:
    """What a dict, a list, a deque, a set or a cell held."""

    __slots__ = ("_before", "holder")

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self._before = _contents(holder)

    def changed(self) -> bool:
        now, before = _contents(self.holder), self._before
        if len(now) != len(before):
            return True
        if isinstance(before, dict):
            return any(key not in before or before[key] is not value for key, value in now.items())
        return any(old is not new for old, new in zip(before, now, strict=True))

    def shrank(self) -> bool:
        return len(_contents(self.holder)) < len(self._before)

    def additions(self) -> Iterator[tuple[Any, Any]]:
        """Each value that it did not hold before, with its key if it has one."""
        now, before = _contents(self.holder), self._before
        known = set(map(id, before.values() if isinstance(before, dict) else before))
        items = now.items() if isinstance(now, dict) else ((None, value) for value in now)
        return ((key, value) for key, value in items if id(value) not in known)

    def restore(self) -> None:
        holder, before = self.holder, self._before
        if not self.changed():
            return
        if isinstance(holder, CellType):
            if before:
                holder.cell_contents = before[0]
        elif isinstance(holder, dict):
            # Key by key: another thread may be reading these globals.
            for key in [key for key in holder if key not in before]:
                del holder[key]
            holder.update({key: value for key, value in before.items() if holder.get(key, before) is not value})
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(before)


def _contents(holder: Any) -> Any:
    if isinstance(holder, dict):
        return dict.copy(holder)
    if not isinstance(holder, CellType):
        return list(holder)
    try:
        return [holder.cell_contents]
    except ValueError:
        return []


def is_generator(value: Any) -> bool:
    """Of random numbers."""
    module = str(type(value).__module__)
    named = type(value).__name__ in ("Generator", "RandomState") and module.startswith(("numpy.random", "torch"))
    return named or type(value) is random.Random


def random_state(generators: Iterable[Any]) -> list[Undo]:
    undo: list[Undo] = []
    for each in generators:
        if isinstance(each, np.random.Generator):
            undo.append(partial(setattr, each.bit_generator, "state", each.bit_generator.state))
        elif hasattr(each, "getstate"):
            undo.append(partial(each.setstate, each.getstate()))
        else:
            undo.append(partial(each.set_state, each.get_state()))
    return undo


def global_random_states() -> dict[Any, object]:
    """By module, in a form that can be compared."""
    return {random: random.getstate(), np.random: pickle.dumps(np.random.get_state(legacy=False))}


def is_writable_array(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and value.flags.writeable and not value.dtype.hasobject


def fingerprint(array: Array) -> int:
    """Of a very large array, it is of a sample."""
    plain = np.asarray(array)
    step = -(-plain.nbytes // MAX_ARRAY_BYTES)
    return zlib.crc32(plain.flat[:: step * 1009].tobytes() if step > 1 else plain.tobytes())


def array_contents(arrays: Iterable[Array]) -> list[Undo]:
    """The smallest first, for as long as the budget lasts."""
    undo: list[Undo] = []
    budget = MAX_ARRAY_BYTES
    for array in sorted(map(np.asarray, arrays), key=lambda each: each.nbytes):
        if (budget := budget - array.nbytes) >= 0:
            undo.append(partial(_put_back, array, array.copy()))
    return undo


def _put_back(array: Array, copy: Array) -> None:
    if array.shape == copy.shape and array.tobytes() != copy.tobytes():
        array[...] = copy
