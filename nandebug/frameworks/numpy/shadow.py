"""Labels for a block of memory that holds bad elements, so that every view of it sees the same ones."""

from collections import Counter

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nandebug.graph.values import Array
from nandebug.recording.blame import KIND_BITS, Blame, Taint
from nandebug.recording.scan import is_inexact, is_numeric


def _unit(root: Array) -> int:
    """The bytes that one label stands for. Records and raw bytes may hold a number at any offset."""
    return root.itemsize if is_numeric(root.dtype) else 1


def lines_up(view: Array, root: Array) -> bool:
    """Whether each element of the view has a label of its own among the root's."""
    if view.dtype == root.dtype:
        return all(stride % root.itemsize == 0 for stride in view.strides) if root.itemsize else True
    if root.dtype.kind == "c":
        is_part = view.dtype.kind == "f" and view.itemsize * 2 == root.itemsize
        return is_part and all(
            step % root.itemsize == 0 or n == 1 for step, n in zip(view.strides, view.shape, strict=True)
        )
    return is_inexact(view.dtype) and not is_inexact(root.dtype) and _unit(root) == 1


def _tally(labels: Array) -> dict[int, int]:
    bad = labels[labels != 0]
    if not bad.size:
        return {}
    if bad.min() == bad.max():
        return {int(bad[0]): bad.size}
    found, counts = np.unique(bad, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


class Shadow:
    def __init__(self, root: Array) -> None:
        self._start, end = byte_bounds(root)
        self._unit = _unit(root)
        self._labels = np.zeros(-(-(end - self._start) // self._unit), np.int32)
        self._counts: Counter[int] = Counter()
        self.blames: dict[int, Blame] = {}
        self.by_kind = [0] * (KIND_BITS + 1)
        self.nbytes = self._labels.nbytes

    def view(self, array: Array) -> Array:
        """The labels of a view of this memory, in its shape."""
        if not array.size:
            return np.zeros(array.shape, np.int32)
        offset = (array.__array_interface__["data"][0] - self._start) // self._unit * 4
        strides = tuple([stride // self._unit * 4 for stride in array.strides])
        return np.ndarray(array.shape, np.int32, self._labels, offset, strides)

    def store(self, array: Array, taint: Taint | None, positions: Array | None = None) -> None:
        """Takes time for the elements written, not for the whole block. `positions` are row-major, and distinct."""
        view = self.view(array)
        labels = np.zeros((), np.int32) if taint is None else taint.labels
        if positions is not None:
            before = _tally(view.flat[positions])
            view.flat[positions] = labels
            after = _tally(labels)
        elif array.flags.writeable and 0 not in array.strides:
            before = _tally(view) if self._counts else {}
            view[...] = labels
            after = _tally(labels)
        else:
            # Its elements may overlap, as in a broadcast or a sliding window.
            before = dict(self._counts)
            view[...] = labels
            after = _tally(self._labels)
        for label, count in after.items():
            self._counts[label] += count
            self.by_kind[label & KIND_BITS] += count
            if taint is not None and label in taint.blames:
                self.blames[label] = taint.blames[label]
        for label, count in before.items():
            self._counts[label] -= count
            self.by_kind[label & KIND_BITS] -= count
            if self._counts[label] <= 0:
                del self._counts[label], self.blames[label]
