"""Counting an array's NaNs and Infs as its pieces go by."""

from collections.abc import Callable, Iterator
from operator import contains
from typing import IO, Any

import numpy as np

from nandebug.graph import Node, Origin, Site
from nandebug.graph.node import Kind, Source
from nandebug.graph.values import Array
from nandebug.recording.scan import INF, NAN, kinds_of, scan, widen

PIECE_BYTES = 1 << 20

# From ascending positions in the order of storage to indices, a row for each axis.
Locate = Callable[[Array], Array]


class Tally:
    """`locate` is for an array that is not stored in row-major order."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], locate: Locate | None = None) -> None:
        self.name = name
        self.inf_source: Source = "input"
        self._shape, self._dtype, self._locate = shape, dtype, locate
        self._seen = 0
        self._counts: dict[Kind, int] = {"nan": 0, "inf": 0}
        self._first: dict[Kind, tuple[tuple[int, ...], bool]] = {}  # and whether it is negative

    def add(self, piece: Array) -> None:
        """The next elements, in the order of storage."""
        piece, start = piece.ravel(), self._seen
        self._seen += piece.size
        if scan(piece) is not None:
            return
        with np.errstate(invalid="ignore"):
            kinds = kinds_of(piece := widen(piece))
        positions = np.flatnonzero(kinds)
        kinds = kinds[positions]
        coords = self._locate(start + positions) if self._locate else None
        codes: dict[Kind, int] = {"nan": NAN, "inf": INF}
        for kind, code in codes.items():
            chosen = np.flatnonzero(kinds == code)
            if not chosen.size:
                continue
            self._counts[kind] += chosen.size
            for axis in () if coords is None else coords:
                chosen = chosen[axis[chosen] == axis[chosen].min()]
            position = int(positions[chosen[0]])
            index = np.unravel_index(start + position, self._shape) if coords is None else coords[:, chosen[0]]
            first = tuple(map(int, index)), kind == "inf" and bool(piece[position].real < 0)
            if len(index) != len(self._shape) or not all(map(contains, map(range, self._shape), first[0])):
                raise ValueError(f"{self.name} has an element outside its shape")
            self._first[kind] = min(self._first.get(kind, first), first)

    def node(self, number: int, site: Site) -> Node:
        node = Node(number, "input", (), self._shape, self._dtype.type, site, name=self.name)
        node.nans, node.infs = self._counts["nan"], self._counts["inf"]
        for kind, (index, negative) in sorted(self._first.items(), key=lambda item: item[1]):
            origin = Origin(node, kind, self.inf_source if kind == "inf" else "input", index, self._counts[kind])
            origin.negative = negative
            node.origins += (origin,)
        return node


# What a reader gives for each array: its tally, or why it could not be checked.
Found = Tally | str


def pieces(file: IO[bytes], dtype: np.dtype[Any], count: int) -> Iterator[Array]:
    """The next `count` elements of the file. It is read, not mapped, so that it may be any size."""
    step = max(PIECE_BYTES // dtype.itemsize, 1)
    for start in range(0, count, step):
        yield read_elements(file, dtype, min(step, count - start))


def read_elements(file: IO[bytes], dtype: np.dtype[Any], count: int) -> Array:
    data = file.read(count * dtype.itemsize)
    if len(data) != count * dtype.itemsize:
        raise EOFError("it is cut short")
    return np.frombuffer(data, dtype)
