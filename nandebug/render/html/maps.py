"""A map of an array's NaNs and Infs, and what their pattern says."""

import math
import re
from dataclasses import dataclass

import numpy as np

from nandebug.graph import Node
from nandebug.graph.spots import Spots, Touched, grid_of, spots_of, table_of
from nandebug.graph.values import Sparse, unpacked
from nandebug.recording.scan import INF, NAN, kinds_of

_MEANINGS = {
    "row": "If rows are samples, look at the sample, or at what is computed along a row.",
    "column": "If columns are features, look at the feature, its weights, or a statistic over the batch.",
    "diagonal": "That is where each item is paired with itself.",
    "scattered": "No one sample or feature stands out, so look at the values themselves.",
}
_PANDAS = "This is pandas's own layout, in which rows and columns may be swapped."


@dataclass
class Map:
    rows: int  # of the grid
    columns: int
    last_row: int  # of the array
    last_column: int
    nans: str  # SVG paths through the runs of cells
    infs: str
    pattern: str
    meaning: str | None
    scale: str | None  # where a cell is not one element


def map_of(node: Node) -> Map | None:
    """None for a clean array or a single number, and where the graph does not say where the elements lie."""
    spots = _spots(node) if (node.nans or node.infs) and node.size > 1 else None
    rows, columns = grid_of(node.shape)
    if spots is None or (len(spots.cells), len(spots.axes)) != (rows * columns, len(node.shape)):
        return None
    pattern, kind = _pattern(spots, node.shape)
    library = node.site and node.site.library
    meaning = _PANDAS if library and library.package == "pandas" and len(node.shape) == 2 else _MEANINGS.get(kind)
    nans, infs = (_runs(spots.cells, columns, digits) for digits in ("[13]+", "2+"))
    height, width = table_of(node.shape)
    return Map(rows, columns, height - 1, width - 1, nans, infs, pattern, meaning, _scale(node.shape))


def _spots(node: Node) -> Spots | None:
    if node.spots:
        return node.spots
    kind = NAN if node.nans else INF
    if node.size in (node.nans, node.infs) and not (node.nans and node.infs):
        axes = tuple(Touched(length, (0,), length - 1) for length in node.shape)
        return Spots(str(kind) * math.prod(grid_of(node.shape)), axes, node.size)
    if (node.nans or 0) + (node.infs or 0) == 1 and node.first_bad and len(node.first_bad) == len(node.shape):
        return spots_of(np.array([kind], np.int8), node.shape, np.array(node.first_bad)[:, None])
    kept = unpacked(node.kept)
    value, coords = (kept.data, kept.coords) if isinstance(kept, Sparse) else (node.value, None)
    if value is None:
        return None
    kinds = kinds_of(np.ma.filled(value, 0))
    return spots_of(kinds, node.shape, coords) if kinds.any() else None


def _runs(cells: str, columns: int, digits: str) -> str:
    return "".join(
        f"M{run.start()} {start // columns}.5h{len(run[0])}"
        for start in range(0, len(cells), columns)
        for run in re.finditer(digits, cells[start : start + columns])
    )


def _scale(shape: tuple[int, ...]) -> str | None:
    height, width = (-(-length // parts) for length, parts in zip(table_of(shape), grid_of(shape), strict=True))
    stacked = f"Axes 0 to {len(shape) - 2} run down. " if len(shape) > 2 else ""
    block = f"{height:,} × {width:,}" if len(shape) > 1 else f"{width:,}"
    return stacked + f"A cell is up to {block} elements." * (height * width > 1) or None


def _pattern(spots: Spots, shape: tuple[int, ...]) -> tuple[str, str]:
    """In words, and as a key of `_MEANINGS`."""
    if spots.count >= math.prod(shape):
        return "Every element.", ""
    if spots.count == 1:
        return f"One element, at {[axis.last for axis in spots.axes]}.", ""
    if spots.diagonal:
        return "On the diagonal.", "diagonal"
    if len(shape) == 1:
        (axis,) = spots.axes
        known = _indices(axis)
        return f"Elements {known}." if known else f"Between {axis.first[0]} and {axis.last}.", ""
    partial = [number for number, axis in enumerate(spots.axes) if axis.count < shape[number]]
    kinds = {0: "row", len(shape) - 1: "column"}
    if partial and spots.count == math.prod(axis.count for axis in spots.axes):
        places = " in ".join(_slices(spots.axes[number], number, shape) for number in reversed(partial))
        if len(partial) == 1:
            whole = f"All of {places}." if _indices(spots.axes[partial[0]]) else f"{places.replace(' ', ' whole ', 1)}."
            return whole, kinds.get(partial[0], "")
        if all(_is_run(spots.axes[number]) and spots.axes[number].count > 1 for number in partial):
            return f"A block: {places}.", ""
    if single := [number for number in partial if spots.axes[number].count == 1]:
        return f"Part of {_slices(spots.axes[single[0]], single[0], shape)}.", kinds.get(single[0], "")
    if len(shape) == 2:
        rows, columns = (f"{axis.count:,} of {length:,}" for axis, length in zip(spots.axes, shape, strict=True))
        dense = 3 * spots.count > math.prod(axis.count for axis in spots.axes)
        return f"{'In' if dense else 'Scattered over'} {rows} rows and {columns} columns.", "" if dense else "scattered"
    return f"In {_slices(spots.axes[0], 0, shape)}.", ""


def _is_run(axis: Touched) -> bool:
    return axis.last - axis.first[0] + 1 == axis.count


def _indices(axis: Touched) -> str | None:
    """None if they are too many to list."""
    if axis.count > 2 and _is_run(axis):
        return f"{axis.first[0]} to {axis.last}"
    *others, last = map(str, axis.first)
    return None if axis.count > len(axis.first) else f"{', '.join(others)} and {last}" if others else last


def _slices(axis: Touched, number: int, shape: tuple[int, ...]) -> str:
    noun, along = (("row", "column")[number], "") if len(shape) == 2 else ("slice", f" of axis {number}")
    known = _indices(axis)
    return f"{noun}{'s' * (axis.count > 1)} {known}{along}" if known else f"{axis.count:,} {noun}s{along}"
