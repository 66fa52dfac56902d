"""Values that cross into torch from NumPy or a `DataLoader`, or out of it, with their history."""

from typing import Any

import numpy as np
import torch

from nandebug.frameworks.numpy.values import ARRAY, SCALAR, SORTS
from nandebug.frameworks.torch.blocks import Mark
from nandebug.frameworks.torch.observer import TorchObserver
from nandebug.frameworks.torch.tensors import number_type, to_array
from nandebug.recording import tracer
from nandebug.recording.flow import Elements, elementwise, opaque
from nandebug.recording.places import Place
from nandebug.recording.variables import contents


def from_data(observer: TorchObserver, data: Any, tensor: torch.Tensor, place: Place) -> bool:
    """`tensor` was just made from `data`. False if nothing in that has a history."""
    host, ref = observer.host, observer.locate(tensor)
    if data is None:
        data = _lookalike(observer, tensor)
    parts = [data] if SORTS[type(data)] in (ARRAY, SCALAR) else []
    # Of a list, the numbers that we know. A tensor in it has by now been turned into one.
    holders = [host.inputs.holder(part) for part in parts] or host.memory.holders_among(contents([data]))
    if ref is None or not holders or ref.layout in ref.block.views:
        return False
    observer.backlog.flush()
    host.arrive(place, host.inputs.frame)
    sources = [host.inputs.examine(holders[0], data)] if parts else tracer.summary_of([each.node for each in holders])
    operands = tuple(holder.node for holder in holders[:1000])
    host.recorder.count_op(place.site, operands)
    node = host.recorder.add("array", operands, ref.shape, number_type(tensor.dtype), place.site)
    ref.node = ref.block.state = ref.block.views[ref.layout] = node
    ref.block.whole = ref.layout
    if type(data) is np.ndarray and data.ctypes.data == tensor.data_ptr():
        ref.block.array, ref.block.unseen = holders[0].root or holders[0], ("shared", node)
    exact = bool(parts) and sources[0].shape == ref.shape
    flow = (elementwise if exact else opaque)(sources, len(ref.shape))
    elements = Elements(to_array(tensor), ref.shape)
    tracer.trace(host.recorder, node, elements, flow, "computed" if exact else "input", garbles=False)
    observer.blocks.store(ref.block, ref.layout, elements.taint)
    if host.recorder.affords(node, elements.values.nbytes):
        node.kept = elements.values[()]
    if tainted := [holder for holder in holders if holder.node.origins]:
        host.ledger.read("array", tainted, place, host.inputs.frame)
    host.ledger.made(Mark(ref.block, ref.layout, node), place, host.inputs.frame)
    return True


def _lookalike(observer: TorchObserver, tensor: torch.Tensor) -> Any:
    """`torch.Tensor(array)` cannot be hooked, but a bad array that it is converting is still alive."""
    alike = [array for array in observer.host.memory.bad_arrays() if array.shape == tuple(tensor.shape)]
    if not alike or not tensor.is_floating_point():
        return None
    values = to_array(tensor)
    with np.errstate(all="ignore"):
        return next((each for each in alike if np.array_equal(each.astype(values.dtype), values, equal_nan=True)), None)


def to_numpy(observer: TorchObserver, tensor: torch.Tensor, array: Any, place: Place) -> None:
    host, ref = observer.host, observer.look_at(tensor, place)
    if ref is None or type(array) is not np.ndarray or host.memory.find(array):
        return
    host.arrive(place, host.inputs.frame)
    taint = observer.tracing.examine(ref, None).taint if ref.node.origins else None
    if ref.node.origins:
        host.ledger.read("array", [ref.mark()], place, host.inputs.frame)
    # From now on NumPy can write to it.
    ref.block.unseen = ref.block.unseen or ("shared", ref.node)
    ref.block.array = host.bring_in("numpy", ref.node, array, taint, place)


def from_loader(observer: TorchObserver, batch: Any, place: Place, number: int) -> None:
    """Say which sample of which batch is bad, whether a worker made it or we saw it made."""
    for tensor in [item for item in contents([batch]) if issubclass(type(item), torch.Tensor)]:
        ref = observer.look_at(tensor, place) if tensor.is_floating_point() and tensor.ndim else None
        taint = ref.block.labels(ref.layout) if ref and ref.node.origins else None
        for label, blame in taint.blames.items() if taint else ():
            for origin in blame.origins:
                origin.sample = origin.sample or (number, int(np.argwhere(taint.labels == label)[0][0]))  # type: ignore[union-attr]
