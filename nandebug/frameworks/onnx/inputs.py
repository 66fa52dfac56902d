"""The values that a model is run on: those in a file, checked against what it wants, or seeded ones."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from nandebug.frameworks.onnx import ModelError
from nandebug.graph.values import Array, limits

SEED = 0
# The sizes of the axes that a model leaves open.
BATCH, LENGTH = 2, 32
MAX_SEEDED_ELEMENTS = 1 << 28


@dataclass
class Wanted:
    name: str
    dtype: np.dtype[Any]
    shape: list[int | str] | None  # an open axis has a name, or is "?"
    optional: bool  # an initializer stands in for it

    def __str__(self) -> str:
        return _described(self.name, self.dtype, self.shape)


def _described(name: str, dtype: np.dtype[Any], shape: Any) -> str:
    axes = "of any shape" if shape is None else f"[{', '.join(map(str, shape))}]"
    return f"`{name}` {'string' if dtype.kind in 'OU' else dtype.name} {axes}"


def wanted_by(graph: onnx.GraphProto, file: str) -> list[Wanted]:
    stored = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    wanted = []
    for each in graph.input:
        tensor = each.type.tensor_type
        if not tensor.elem_type:
            raise ModelError(f"{file}: its input `{each.name}` is not a tensor, and only tensors can be given")
        open_or_sized: list[int | str] = [
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or "?"
            for axis in tensor.shape.dim
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        wanted.append(
            Wanted(each.name, dtype, open_or_sized if tensor.HasField("shape") else None, each.name in stored)
        )
    return wanted


def listed(wanted: list[Wanted]) -> str:
    return f"The model wants {', '.join(str(each) for each in wanted if not each.optional) or 'no inputs'}"


def read(path: Path, wanted: list[Wanted]) -> dict[str, Array]:
    """Arrays that the model has no use for are left alone."""
    how = "save them with np.savez(file, name=array, ...)"
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ModelError(f"{path} is not an .npz file. {listed(wanted)}: {how}")
    try:
        with np.load(path, allow_pickle=False) as archive:
            held = list(archive)
            given = {each.name: np.asarray(archive[each.name]) for each in wanted if each.name in held}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ModelError(f"{path} cannot be read: {error}") from error
    if missing := [f"`{each.name}`" for each in wanted if each.name not in given and not each.optional]:
        has = ", ".join(f"`{name}`" for name in held) or "nothing"
        raise ModelError(f"{path} has no {' or '.join(missing)}; it holds {has}. {listed(wanted)}: {how}")
    present = [each for each in wanted if each.name in given]
    given = {each.name: _in_own_type(given[each.name], each.dtype) for each in present}
    if wrong := [each.name for each in present if not _fits(given[each.name], each)]:
        has = ", ".join(_described(name, given[name].dtype, given[name].shape) for name in wrong)
        raise ModelError(f"{path} has {has}. {listed(wanted)}")
    return given


def _in_own_type(array: Array, dtype: np.dtype[Any]) -> Array:
    """An .npz file cannot say that it holds bfloat16 or float8, nor hold Python strings."""
    if dtype.isbuiltin == 2 and array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize:
        return array.view(dtype)
    if (dtype.isbuiltin == 2 and array.dtype.kind == "f") or (dtype.kind, array.dtype.kind) == ("O", "U"):
        return array.astype(dtype)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _fits(array: Array, wanted: Wanted) -> bool:
    shape = array.shape if wanted.shape is None else wanted.shape
    if array.dtype != wanted.dtype or array.ndim != len(shape):
        return False
    return all(isinstance(axis, str) or axis == size for axis, size in zip(shape, array.shape, strict=True))


def seeded(wanted: list[Wanted]) -> dict[str, Array]:
    """Floats that log, sqrt and a probability all accept, and ones, which suit indices, lengths and integer masks."""
    generator, sizes = np.random.default_rng(SEED), dict[str, int]()
    values = {}
    for each in (each for each in wanted if not each.optional):
        shape = []
        for position, axis in enumerate(each.shape or []):
            size = LENGTH if position else BATCH
            shape.append(axis if isinstance(axis, int) else size if axis == "?" else sizes.setdefault(axis, size))
        if np.prod(shape, dtype=object) > MAX_SEEDED_ELEMENTS:
            raise ModelError(f"{each} is too large to make up: give it with --inputs")
        made = generator.uniform(0.1, 0.9, shape) if limits(each.dtype) else np.ones(shape, np.int8)
        if each.dtype.kind == "b":  # a mask may say what to keep or what to hide, and must not hide everything
            made.flat[1::2] = 0
        values[each.name] = (made.astype(str) if each.dtype.kind == "O" else made).astype(each.dtype)
    return values


def described(values: dict[str, Array]) -> str:
    return ", ".join(_described(name, array.dtype, array.shape) for name, array in values.items())
