"""Test values in a `.nangraph`: packed into a few `.npy` members, and read only when asked for."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from nandebug.errors import GraphFileError
from nandebug.graph.node import Node
from nandebug.graph.schema import SavedValue, Span
from nandebug.graph.values import Array, Deferred, Patch, Sparse

# A member for each value would cost about 100 µs a node.
POOL_BYTES = 1 << 20
DAMAGE = (BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, OverflowError, RuntimeError, OSError)


@contextmanager
def damage_reported(path: object) -> Iterator[None]:
    try:
        yield
    except GraphFileError:
        raise
    except DAMAGE as error:
        raise GraphFileError(f"{path} is damaged: {error}") from error


def _storable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`.npy` cannot name bfloat16 and its kin, so their bits are stored."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.isbuiltin == 2 else dtype.newbyteorder("=")


class PoolWriter:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._open: dict[np.dtype[Any], tuple[Span, list[Array]]] = {}
        self._pools = 0

    def add(self, node: Node, saved: Mapping[int, Node]) -> SavedValue | None:
        kept = node.kept.unpack() if isinstance(node.kept, Deferred) else node.kept
        if kept is None or node.dtype is None:
            return None
        if isinstance(kept, Sparse):
            return SavedValue(self._span(kept.data), coords=self._span(kept.coords))
        if isinstance(kept, Patch):
            if kept.before.id in saved:
                return SavedValue(self._span(kept.values), positions=self._span(kept.positions), before=kept.before.id)
            if (kept := kept.read()) is None:
                return None
        if isinstance(kept, np.ma.MaskedArray):
            return SavedValue(self._span(kept.data), mask=self._span(np.ma.getmaskarray(kept)))
        return SavedValue(self._span(np.asarray(kept, node.dtype)))

    def _span(self, array: Array) -> Span:
        dtype = _storable(array.dtype)
        flat = array.ravel().view(dtype) if array.dtype.isbuiltin == 2 else array.ravel().astype(dtype, copy=False)
        if dtype in self._open and (self._open[dtype][0].size + flat.size) * dtype.itemsize > POOL_BYTES:
            self._flush(dtype)
        if dtype not in self._open:
            self._open[dtype] = Span(self._pools, 0, 0), []
            self._pools += 1
        filled, parts = self._open[dtype]
        span = Span(filled.pool, filled.size, flat.size)
        filled.size += flat.size
        parts.append(flat)
        return span

    def _flush(self, dtype: np.dtype[Any]) -> None:
        filled, parts = self._open.pop(dtype)
        with self._archive.open(f"values/{filled.pool}.npy", "w", force_zip64=True) as member:
            np.save(member, parts[0] if len(parts) == 1 else np.concatenate(parts), allow_pickle=False)

    def close(self) -> None:
        for dtype in list(self._open):
            self._flush(dtype)


class PoolReader:
    def __init__(self, archive: ZipFile, path: object) -> None:
        self.path = path
        self._archive = archive
        self._pools: dict[int, Array] = {}

    def read(self, span: Span) -> Array:
        if span.pool not in self._pools:
            with self._archive.open(f"values/{span.pool}.npy") as member:
                self._pools[span.pool] = np.lib.format.read_array(member, allow_pickle=False)
            self._pools[span.pool].flags.writeable = False
        return self._pools[span.pool][span.start : span.start + span.size].reshape(span.size)


class StoredValue(Deferred):
    def __init__(
        self, pools: PoolReader, saved: SavedValue, shape: tuple[int, ...], dtype: np.dtype[Any], before: Node | None
    ) -> None:
        if saved.coords is None and saved.positions is None and saved.data.size != math.prod(shape):
            raise ValueError(f"a value of {saved.data.size} elements is given the shape {shape}")
        self._pools = pools
        self._saved = saved
        self._shape = shape
        self._dtype = dtype
        self._before = before

    def unpack(self) -> Any:
        saved, read = self._saved, self._pools.read
        with damage_reported(self._pools.path):
            data = read(saved.data)
            data = data.view(self._dtype) if self._dtype.isbuiltin == 2 else data.astype(self._dtype, copy=False)
            if saved.coords is not None:
                return Sparse(self._shape, read(saved.coords).reshape(len(self._shape), data.size), data)
            if saved.positions is not None and self._before is not None:
                return Patch(self._before, read(saved.positions), data)
            if saved.mask is not None:
                return np.ma.MaskedArray(data.reshape(self._shape), read(saved.mask).reshape(self._shape))
            return data.reshape(self._shape) if self._shape else data[0]

    def read(self) -> Any:
        kept = self.unpack()
        with damage_reported(self._pools.path):
            return kept.read() if isinstance(kept, Deferred) else kept
