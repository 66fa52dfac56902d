"""NaNs and Infs under a mask: they count for nothing, but keep their origins in case the mask is lost."""

from collections.abc import Sequence

import numpy as np

from nandebug.frameworks.numpy.memory import Entry, Held
from nandebug.recording.blame import KIND_BITS, Taint, joined
from nandebug.recording.flow import Elements
from nandebug.recording.scan import INF, NAN, kinds_of, scan


def with_masked_labels(output: Elements, operands: Sequence[Entry | Held]) -> Taint | None:
    """The output's labels, and for each masked bad element those of all the operands' bad elements of its kind."""
    if output.hidden is None or scan(output.values) is not None:
        return output.taint
    roots = [holder.root or holder for holder in operands if isinstance(holder, Entry)]
    behind = [blame for root in roots if root.shadow for blame in root.shadow.blames.values()]
    kinds = kinds_of(output.values) * output.hidden
    taint = output.taint or Taint(np.zeros(kinds.shape, np.int32), {})
    labels, blames = np.array(taint.labels), dict(taint.blames)
    for kind in (NAN, INF):
        if sources := [blame for blame in behind if blame.label & KIND_BITS == kind]:
            blame = joined(kind, sources)
            labels[kinds == kind], blames[blame.label] = blame.label, blame
    return Taint(labels, blames).trimmed()
