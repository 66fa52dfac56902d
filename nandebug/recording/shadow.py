"""Labels for a block of memory that holds bad elements, so that every view of it sees the same ones."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nandebug.graph.values import Array
from nandebug.recording.blame import KIND_BITS, Blame, Taint


def _tally(labels: Array) -> dict[int, int]:
    bad = labels[labels != 0]
    if not bad.size:
        return {}
    if bad.min() == bad.max():
        return {int(bad[0]): bad.size}
    found, counts = np.unique(bad, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


class Shadow:
    def __init__(self, size: int) -> None:
        self._labels = np.zeros(size, np.int32)
        self._counts: Counter[int] = Counter()
        self.blames: dict[int, Blame] = {}
        self.by_kind = [0] * (KIND_BITS + 1)
        self.nbytes = self._labels.nbytes

    def strided(self, offset: int, shape: tuple[int, ...], strides: Sequence[int]) -> Array:
        """The labels of a view of this memory. The offset and strides count elements."""
        if 0 in shape:
            return np.zeros(shape, np.int32)
        return np.ndarray(shape, np.int32, self._labels, offset * 4, tuple([stride * 4 for stride in strides]))

    def write(self, view: Array, taint: Taint | None, positions: Array | None = None, overlaps: bool = False) -> None:
        """Takes time for the elements written, not for the whole block. `positions` are row-major, and distinct."""
        labels = np.zeros((), np.int32) if taint is None else taint.labels
        if positions is not None:
            before = _tally(view.flat[positions])
            view.flat[positions] = labels
            after = _tally(labels)
        elif not overlaps:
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
