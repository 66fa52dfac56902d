"""Looking at a tensor's numbers."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import torch

from nandebug.frameworks.torch import private
from nandebug.graph.values import Array

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SPARSE = (torch.sparse_coo, torch.sparse_csr)
_WIDE = (torch.float32, torch.float64)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@cache
def number_type(dtype: torch.dtype) -> type | None:
    name = str(dtype).removeprefix("torch.")
    return np.sctypeDict.get(name) or getattr(ml_dtypes, name, None)


def has_own_dispatch(cls: type) -> bool:
    """Such a subclass, as DTensor is, turns each op into ops on plain tensors."""
    return cls not in _PLAIN and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def dense_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """The strided tensor that holds its numbers, or None if we cannot look at them."""
    if type(tensor) not in _PLAIN and has_own_dispatch(type(tensor)):
        return None
    if tensor.layout is not torch.strided:
        return private.stored_values(tensor) if tensor.layout in _SPARSE and not tensor.is_meta else None
    if tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor) or number_type(tensor.dtype) is None:
        return None
    return None if private.has_no_memory(tensor) else tensor


def answers_at_once(tensor: torch.Tensor) -> bool:
    """Whether its numbers can be read without waiting for a device."""
    return tensor.is_cpu


def squares_or_norm(tensor: torch.Tensor) -> tuple[torch.Tensor, float]:
    """A scalar on the tensor's device that is finite if the tensor is, and the power that makes it the norm."""
    dtype = tensor.dtype
    if dtype in _WIDE and tensor.is_cpu:
        flat = tensor.view(-1) if tensor.is_contiguous() else _in_memory_order(tensor).reshape(-1)
        return torch.dot(flat, flat), 0.5
    if dtype.itemsize == 1 or dtype is torch.complex32:
        tensor = tensor.to(torch.complex64 if dtype.is_complex else torch.float32)
    narrow = tensor.dtype.itemsize == 2
    return torch.linalg.vector_norm(tensor, dtype=torch.float32 if narrow else None), 1


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def to_array(tensor: torch.Tensor) -> Array:
    """Always of a copy: `numpy()` would stop the tensor's own storage from ever being resized."""
    copy = tensor.detach().resolve_conj().resolve_neg().to("cpu", memory_format=torch.contiguous_format, copy=True)
    scalar: Any = number_type(copy.dtype)
    if scalar.__module__ == "ml_dtypes":
        return np.asarray(copy.view(_BITS[copy.dtype.itemsize]).numpy().view(scalar))
    return copy.numpy()


def coordinates(indices: torch.Tensor, values_shape: tuple[int, ...]) -> Array:
    """Where each of a sparse tensor's stored values stands, a row for each axis."""
    inner = np.indices(values_shape).reshape(len(values_shape), -1)
    return np.concatenate([to_array(indices)[:, inner[0]], inner[1:]])
