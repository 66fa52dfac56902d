"""Stand-ins for the names that NumPy's arrays and scalars are pickled under, for a restricted unpickler.

NumPy's own would trust the file's description of a type, which can make it take any bytes for pointers.
"""

import re
from typing import Any

import numpy as np

from nandebug.graph.values import Array


class PickledType:
    code: object = None
    order: object = "="

    def __init__(self, code: object, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.order = state[1]

    def numbers_in(self, data: bytes) -> Array | None:
        """None for text, dates, records and objects."""
        plain = isinstance(self.code, str) and re.fullmatch(r"[biufc]\d+", self.code)
        return np.frombuffer(data, (">" if self.order == ">" else "<") + plain[0]) if plain else None


class PickledArray:
    numbers: Array | None = None
    may_hold_numbers = True

    def __init__(self, *_: object) -> None:
        """Its contents come afterwards."""

    def __setstate__(self, state: tuple[int, tuple[int, ...], PickledType, bool, bytes]) -> None:
        _, shape, dtype, fortran, data = state
        flat = dtype.numbers_in(data)
        self.numbers = None if flat is None else flat.reshape(shape, order="F" if fortran else "C")
        self.may_hold_numbers = not (isinstance(dtype.code, str) and dtype.code.startswith(("U", "S", "M", "m")))


def _scalar(dtype: PickledType, data: bytes) -> PickledArray:
    scalar = PickledArray()
    scalar.__setstate__((1, (), dtype, False, data))
    return scalar


STAND_INS: list[tuple[Any, str]] = [
    (PickledType, "numpy.dtype"),
    (PickledArray, "numpy.ndarray"),
    (lambda: b"", "builtins.bytes"),  # the contents of an empty array
    *((PickledArray, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
