"""The tensors and numbers in a file that `torch.save` wrote. It is loaded only with `weights_only`."""

import pickle
import re
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, ZipFile

import numpy as np
import torch

from nandebug.errors import ArrayFileError, UnreadableError
from nandebug.frameworks.stored.pickled import STAND_INS, PickledArray
from nandebug.frameworks.stored.tally import PIECE_BYTES, Found, Tally
from nandebug.frameworks.torch.tensors import dense_part, number_type, to_array
from nandebug.graph.values import Array
from nandebug.recording.scan import is_inexact

MAX_NESTING = 100
# A view can repeat a few stored numbers any number of times.
MAX_REPEATED = 1 << 28
# The best score so far, and the range that a quantization observer has seen.
_STARTS_INFINITE = re.compile(r"(^|[._])(best|worst|kth_value|min_val|max_val)(_[a-z_]+)?$")


def read(path: Path) -> Iterator[Found]:
    stack: list[tuple[tuple[str, ...], Any]] = [((), _load(path))]
    seen: dict[int, Any] = {}  # holding each keeps its id from being used again
    while stack:
        keys, value = stack.pop()
        name = ".".join(keys) or path.stem
        if len(keys) > MAX_NESTING:
            raise ArrayFileError(f"{path} is nested more than {MAX_NESTING} deep, which is the limit")
        if isinstance(value, float | complex):
            yield _numbers(name, value)
        elif isinstance(value, Namespace):
            stack.append((keys, vars(value)))
        elif id(value) in seen:
            continue
        elif isinstance(value, PickledArray):
            if seen.setdefault(id(value), value).may_hold_numbers:
                yield _array(name, value.numbers)
        elif isinstance(value, torch.Tensor) and not value.is_nested:
            yield _tensor(name, _from_file(seen.setdefault(id(value), value), path))
        elif isinstance(value, list | tuple) and {type(item) for item in value} == {float}:
            yield _numbers(name, seen.setdefault(id(value), value))
        elif isinstance(value, Mapping | list | tuple | set | torch.Tensor):
            seen[id(value)] = value
            parts = value.unbind() if isinstance(value, torch.Tensor) else value
            items = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
            stack += reversed([((*keys, _label(key)), item) for key, item in items])
        elif torch.is_storage(value):
            yield f"`{name}` is a bare storage"


def _label(key: object) -> str:
    if isinstance(key, PickledArray) and key.numbers is not None and key.numbers.ndim == 0:
        key = key.numbers.item()
    return str(key) if isinstance(key, str | int | float) else f"<{type(key).__name__}>"


def _load(path: Path) -> Any:
    mappable = _is_mappable(path)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.sparse.check_sparse_tensor_invariants(),  # type: ignore[no-untyped-call]
            torch.serialization.safe_globals([Namespace, *STAND_INS]),  # these only hold attributes
        ):
            try:
                return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
            except RuntimeError as error:
                if "unable to mmap" not in str(error):
                    raise
            # PyTorch maps the file as writable, which the system refuses if it is larger than memory.
            return torch.load(path, map_location="meta", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        # An unpickler that is given damaged bytes can raise anything.
        raise _refusal(path, error) from error


def _is_mappable(path: Path) -> bool:
    """Not the format before zips, nor a zip that was compressed later, whose bytes would be taken for numbers."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
    with ZipFile(path) as archive:
        return all(entry.compress_type == ZIP_STORED for entry in archive.infolist())


def _from_file(tensor: torch.Tensor, path: Path) -> torch.Tensor:
    """For a tensor that was loaded without its numbers, one that has them, mapped as read-only."""
    storage = tensor.untyped_storage() if tensor.is_meta and tensor.layout is torch.strided else None
    offset = getattr(storage, "_checkpoint_offset", None)
    if storage is None or offset is None or not tensor.numel():
        return tensor
    with warnings.catch_warnings(action="ignore"):
        stored = torch.from_numpy(np.memmap(path, np.uint8, "r", offset, storage.nbytes()))
    return stored.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _refusal(path: Path, error: Exception) -> ArrayFileError:
    """PyTorch's own message runs to paragraphs, and advises loading the file unsafely."""
    text = str(error)
    if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", text)):
        return UnreadableError(
            f"{path} refers to {needed[1]}, which weights_only refuses: loading it could run code. "
            "Save only tensors and plain values, such as a state_dict"
        )
    if "TorchScript" in text:
        return UnreadableError(f"{path} is a TorchScript program, which weights_only refuses. Save its state_dict")
    reason = text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0].partition(". ")[0]
    return ArrayFileError(
        f"{path} is damaged, or is no checkpoint that weights_only reads: {reason or type(error).__name__}"
    )


def _numbers(name: str, value: Any) -> Tally:
    array = np.array(value)
    tally = Tally(name, array.shape, array.dtype)
    # A scheduler's `best`, or a limit that is switched off, is Inf on purpose.
    tally.inf_source = "constant"
    tally.add(array)
    return tally


def _array(name: str, array: Array | None) -> Found:
    if array is None:
        return f"`{name}` is a NumPy array of objects or records"
    if array.ndim == 0:
        return _numbers(name, array)
    tally = Tally(name, array.shape, array.dtype)
    tally.add(array)
    return tally


def _tensor(name: str, tensor: torch.Tensor) -> Found:
    tensor, shape, locate = tensor.detach(), tuple(tensor.shape), None
    if tensor.layout is not torch.strided and not tensor.is_meta:
        tensor = tensor.to_sparse(layout=torch.sparse_coo).coalesce()
        indices, tensor = to_array(tensor.indices()), tensor.values()

        def locate(positions: Array) -> Array:
            entry, *within = np.unravel_index(positions, tuple(tensor.shape))
            return np.array([*indices[:, entry], *within])

    if tensor.numel() > MAX_REPEATED and not tensor.is_meta and tensor.nbytes > tensor.untyped_storage().nbytes():
        return f"`{name}` is a view that repeats its numbers to more than {MAX_REPEATED:,} elements"
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    if dense_part(tensor) is None and (tensor.numel() or number_type(tensor.dtype) is None):
        return f"`{name}` has no numbers that can be read ({tensor.dtype} on {tensor.device})"
    dtype = np.dtype(number_type(tensor.dtype))
    tally = Tally(name, shape, dtype, locate)
    if len(shape) < 2 and _STARTS_INFINITE.search(name):
        tally.inf_source = "constant"
    for piece in _pieces(tensor) if is_inexact(dtype) and tensor.numel() else ():
        tally.add(to_array(piece))
    return tally


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """In row-major order, whatever its strides."""
    if tensor.nbytes <= PIECE_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        step = max(PIECE_BYTES * len(tensor) // tensor.nbytes, 1)
        for start in range(0, len(tensor), step):
            yield from _pieces(tensor[start : start + step])
