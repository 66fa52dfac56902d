"""The labels of a view or an indexed part, which need no tracing: they are its source's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nandebug.frameworks.numpy.calls import Action, Call
from nandebug.frameworks.numpy.inputs import Holder, Inputs
from nandebug.frameworks.numpy.memory import Entry, Memory
from nandebug.frameworks.numpy.values import ARRAY, SORTS, SPARSE, elements_of, plain
from nandebug.recording import tracer
from nandebug.recording.blame import GARBAGE, KIND_BITS, Taint, misfits


def labels_of_part(inputs: Inputs, memory: Memory, call: Call, holders: list[Holder], value: Any) -> Taint | None:
    """The labels of a view, or of an indexed part, found in time for its own size and not its source's."""
    if type(value) in (int, bool):
        return None
    root = memory.entry_for(value).root if SORTS[type(value)] in (ARRAY, SPARSE) else None
    is_view = root is not None and any((holder.root or holder) is root for holder in holders)
    if not is_view and call.op.action is not Action.INDEX:
        return None
    elements = elements_of(value)
    kinds = tracer.visible_kinds(elements)
    if is_view:
        taint = inputs.labels(memory.entry_for(value), elements.values, kinds)
    elif isinstance(source := holders[0], Entry) and elements.coords is None:
        base = call.args[0]
        if SORTS[type(base)] is SPARSE or plain(base).dtype != elements.values.dtype:
            return None
        taint = _indexed(inputs, source, plain(base), call.args[1], holders[1:], call.values[1:], kinds)
    else:
        return None
    labels = np.reshape(taint.labels, kinds.shape)
    labels = labels if elements.hidden is None else np.asarray(labels * ~elements.hidden)
    if misfits(labels, kinds).any():
        return None
    return Taint(labels, taint.blames).trimmed() or Taint(labels, {})


def _indexed(
    inputs: Inputs, source: Entry, base: Any, key: Any, holders: Sequence[Holder], indices: Sequence[Any], kinds: Any
) -> Taint:
    root = source.root or source
    if root.shadow is None:
        taint = Taint(np.zeros(kinds.shape, np.int32), {})
    elif base.dtype.kind == "f" and plain(root()).dtype.kind == "c":
        whole = inputs.labels(source, base, tracer.visible_kinds(elements_of(base)))
        taint = Taint(np.asarray(whole.labels[key]), whole.blames)
    else:
        taint = Taint(np.asarray(root.shadow.view(base)[key]), root.shadow.blames)
    for holder, index in zip(holders, indices, strict=True):
        # What a garbled position picks is garbage too. A garbled mask only drops elements.
        if holder.node.origins and index is key and plain(index).dtype != bool:
            garbled = inputs.examine(holder, index).taint
            if garbled is not None:
                spread = garbled.labels.reshape(garbled.labels.shape + (1,) * (kinds.ndim - garbled.labels.ndim))
                labels = np.where((taint.labels == 0) & (spread & KIND_BITS == GARBAGE), spread, taint.labels)
                taint = Taint(labels, taint.blames | garbled.blames)
    return taint
