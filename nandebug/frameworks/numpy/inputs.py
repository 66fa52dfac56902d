"""The node and the labels of each operand, including values that were made or changed where we could not see."""

import cmath
import re
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import numpy as np

from nandebug.frameworks.numpy.memory import STALE, Entry, Held, Memory, covers, root_of, settle
from nandebug.frameworks.numpy.values import ARRAY, SCALAR, SORTS, SPARSE, copy_of, elements_of, plain, shape_of
from nandebug.graph import Node, Site
from nandebug.graph.node import Source
from nandebug.graph.values import Array, Patch
from nandebug.recording import tracer
from nandebug.recording.blame import GARBAGE, KIND_BITS, Taint, relabel
from nandebug.recording.flow import Elements, opaque
from nandebug.recording.frames import user_frames
from nandebug.recording.ledger import Ledger
from nandebug.recording.placement import Producer, find_producer
from nandebug.recording.places import Place, writes_non_finite
from nandebug.recording.recorder import Recorder
from nandebug.recording.scan import INF, NAN, is_inexact, is_numeric, number_type, scan
from nandebug.recording.variables import Variables, contents

# Up to this many elements, a scan or a copy costs less than deciding to do without it.
SMALL = 4096
# An op that takes a few rows of a data set must not pay for scanning all of it.
LAZY_SIZE = 1 << 16
LAZY_SIZE_WITH_VALUES = 1 << 27
_LOADS = re.compile(r"load|read|fetch|parse|open|from_?(file|text|txt)", re.IGNORECASE)
_MARKS_MISSING = ("pandas", "xarray", "polars")

Holder = Entry | Held


class Inputs:
    """`place` and `frame` say where the program is now."""

    ledger: Ledger

    def __init__(self, recorder: Recorder, memory: Memory) -> None:
        self._recorder = recorder
        self._memory = memory
        self._constants: dict[object, Held] = {}
        self.place: Place | None = None
        self.frame: FrameType | None = None

    def node(self, op: str, operands: tuple[Node, ...], value: Any, site: Site | None) -> Node:
        """A node for this value, with its test value but not yet its counts."""
        array = plain(value)
        node = self._recorder.add(op, operands, shape_of(value, array), number_type(array), site)
        self.keep(node, value)
        return node

    def keep(self, node: Node, value: Any) -> None:
        if self._recorder.keeps_values:
            array = plain(value)
            if not array.dtype.hasobject and self._recorder.affords(node, array.nbytes):
                node.kept = copy_of(value)

    def holder(self, value: Any, *, lazily: bool = False) -> Holder:
        """The value's holder, with its node up to date. `lazily`: a large new array need not be scanned."""
        sort = SORTS[type(value)]
        if sort is not ARRAY and sort is not SPARSE:
            return self._memory.scalars.get(id(value)) or self._new_scalar(value, sort is SCALAR)
        entry = self._memory.entry_for(value)
        if entry.basis is not (entry.root or entry).state:
            self._renew(entry, value, lazily)
        elif type(value) is not np.ndarray and entry.node.origins:
            self.examine(entry, value)  # its mask may have changed
        elif entry.node.kept is not None and not (lazily and entry.node.size > SMALL):
            self._check_kept(entry, value)
        return entry

    def constant(self, value: Any) -> Held:
        key = type(value), value or repr(value)
        held = self._constants.get(key)
        if held is None:
            if len(self._constants) > 1000:
                self._constants.clear()
            held = self._constants[key] = Held(value, self.node("constant", (), value, None))
        return held

    def _new_scalar(self, value: Any, numpy: bool) -> Held:
        if isinstance(value, int | np.integer) or (not numpy and cmath.isfinite(value)):
            return self.constant(value)
        if not numpy:
            # Its origin waits until it is seen to get into an output: `x < np.inf` makes nothing bad.
            held = Held(value, self.node("constant", (), value, self.place and self.place.site))
            tracer.describe(held.node, elements := elements_of(value), tracer.visible_kinds(elements))
            return held
        elements = elements_of(value)
        if scan(elements.values) is None:
            node = self._adopt(value, elements, None, None)
        else:
            node = self._input(value, ())
        return self._memory.hold(value, node, elements.taint and next(iter(elements.taint.blames.values())))

    def _renew(self, entry: Entry, value: Any, lazily: bool) -> None:
        """A value that is new to us, a view that no hook saw made, or one whose memory has been written since."""
        root, array = entry.root or entry, plain(value)
        parent = root.state or self._named_parent(entry, value)
        large = array.size > (LAZY_SIZE_WITH_VALUES if self._recorder.keeps_values else LAZY_SIZE)
        site = self.place and self.place.site
        if parent is not None:
            node = self.node("sparse" if SORTS[type(value)] is SPARSE else "view", (parent,), value, site)
            node.view_of = 0
            node.name = entry.node.name if entry.basis is not STALE else None
            settle(entry, node, whole=False)
            if root.shadow is not None or not large:
                self.examine(entry, value, is_new=True)
            elif parent.nans is None:
                node.nans = node.infs = None
        elif large and lazily:
            self.unscanned(entry, value)
        else:
            entry.basis = STALE
            self.examine(entry, value)

    def unscanned(self, entry: Entry, value: Any) -> Entry:
        node = self._input(value, (), entry.root or entry)
        node.nans = node.infs = node.kept = None
        settle(entry, node, covers(entry, plain(value)))
        return entry

    def _named_parent(self, entry: Entry, value: Any) -> Node | None:
        """In `x.T`, the input is `x`."""
        if entry.root is None or SORTS[type(value)] is SPARSE:
            return None
        named = [other for _, other in self._variables()]
        if any(other is value for other in named):
            return None
        owner = entry.root()
        sharing = (other for other in named if SORTS[type(other)] in (ARRAY, SPARSE) and root_of(other) is owner)
        parent = next((other for other in sharing if plain(other).size >= plain(value).size), None)
        return None if parent is None else self.holder(parent, lazily=True).node

    def _variables(self) -> list[tuple[str, Any]]:
        frame = next(user_frames(self.frame), None)
        if frame is None or self.place is None:
            return []
        with Variables(frame) as variables:
            return list(variables.named(self.place.names))

    def name_by_variable(self, value: Any, node: Node) -> None:
        """For a value that a function returned, whose op therefore assigned nothing."""
        if node.name is None and node.op != "constant" and not (node.site and node.site.target):
            node.name = next((name for name, other in self._variables() if other is value), None)

    def _input(
        self, value: Any, operands: tuple[Node, ...], root: Entry | None = None, site: Site | None = None
    ) -> Node:
        op, place = "input", self.place
        if root is not None and root.born is not None and root.state is None:
            allocator, place = root.born
            op = allocator if place.direct else op
        node = self.node(op, operands, value, site or (place and place.site))
        node.name = next((name for name, other in self._variables() if other is value), None)
        return node

    def _check_kept(self, entry: Entry, value: Any) -> None:
        """Unseen code, such as a shuffle, may have changed the numbers since the test value was taken."""
        kept, array = entry.node.kept, plain(value)
        if isinstance(kept, Patch):
            self.keep(entry.node, value)
        elif type(kept) is np.ndarray and (kept.shape != array.shape or kept.tobytes() != array.tobytes()):
            if not np.array_equal(kept, array, equal_nan=is_inexact(array.dtype)):
                self.examine(entry, value, changed=True)

    def labels(self, entry: Entry, array: Array, kinds: Array) -> Taint:
        """What the shadow says of these elements. It may be out of date: see `misfits`."""
        root = entry.root or entry
        if root.shadow is None:
            return Taint(np.zeros(array.shape, np.int32), {})
        taint = Taint(root.shadow.view(array), root.shadow.blames)
        if array.dtype.kind == "f" and plain(root()).dtype.kind == "c" and (part := taint.trimmed()):
            # The label is the whole complex number's, and this part of it may be finite, or Inf beside a NaN.
            parts = [relabel(part.labels, part.blames, kind) * (kinds == kind) for kind in (NAN, INF)]
            return Taint(np.asarray(parts[0] + parts[1]), part.blames)
        return taint

    def examine(
        self, holder: Holder, value: Any, saved: Array | None = None, *, is_new: bool = False, changed: bool = False
    ) -> Elements:
        """Scan an operand, and bring its node and labels in line with what it really holds."""
        elements = elements_of(value, saved)
        if isinstance(holder, Held):
            blame, elements.node = holder.blame, holder.node
            elements.taint = blame and Taint(np.array(blame.label, np.int32), {blame.label: blame})
            return elements
        array, root = plain(value), holder.root or holder
        node = None if holder.basis is STALE else holder.node
        norm = scan(elements.values) if root.shadow is None else None
        kinds = np.zeros((), np.int8)
        if norm is None and is_numeric(array.dtype):
            kinds = tracer.visible_kinds(elements)
            taint = self.labels(holder, array, kinds)
            labels = taint.labels if elements.hidden is None else np.asarray(taint.labels * ~elements.hidden)
            wrong = misfits(labels, kinds)
            elements.taint = Taint(labels, taint.blames).trimmed()
            if wrong.any():
                elements.node = self._adopt(value, elements, wrong, holder, None if is_new else node)
                self._memory.store(holder, array, elements.taint)
                settle(holder, elements.node, covers(holder, array) and (root.state is None or holder.root is None))
                if self.place and self.frame and not self.place.direct:
                    self.ledger.made(holder, self.place, self.frame)  # the library may return it without another op
                return elements
        nans = int(np.count_nonzero(kinds == NAN))
        if node is None or changed:
            node = self._input(value, () if node is None else (node,), root)
            settle(holder, node, covers(holder, array))
        elif not is_new and node.nans is not None:
            if (nans, bool(elements.taint)) == (node.nans, bool(node.origins)) and node.shape == elements.shape:
                if nans + (node.infs or 0) >= np.count_nonzero(kinds) >= (node.infs or 0):
                    elements.node = node
                    return elements
            node = self.node(
                "view" if elements.hidden is None else "masked", (node,), value, self.place and self.place.site
            )
            settle(holder, node, whole=False)
        if norm is not None and norm >= 0:
            node.norm = norm
        node.nans = node.infs = 0
        if norm is None and is_numeric(array.dtype):
            tracer.describe(node, elements, kinds)
            tracer.note_drops(node, node.operands if node.op == "masked" else ())
        elements.node = node
        return elements

    def _adopt(
        self, value: Any, elements: Elements, wrong: Array | None, entry: Entry | None, before: Node | None = None
    ) -> Node:
        """Make an input node for a value whose `wrong` elements are not as we last saw them."""
        root = entry and (entry.root or entry)
        known = before is not None and before.nans is not None
        producer, source = self._producer(value, root, known, before)
        site = producer.site if producer else self.place.site if self.place else before and before.site
        read = self._read_by(producer, site, entry)
        fitting = None
        if elements.taint is not None and wrong is not None:
            fitting = Taint(np.asarray(elements.taint.labels * ~wrong), elements.taint.blames)
            if before is not None and (elements.taint.labels * wrong).any():
                read.append(before)  # its bad elements have moved, as in a shuffle
        node = self._input(value, tuple(dict.fromkeys([*([before] if before else []), *read])), root, site)
        node.op = "input"
        hidden = elements.hidden
        if wrong is not None:
            elements.hidden = ~wrong if hidden is None else hidden | ~wrong
        flow = opaque(tracer.summary_of(read), len(elements.shape))
        taint = tracer.Trace(self._recorder, node, elements, flow).run(source, garbles=False)
        if fitting is not None:
            labels, blames = (taint.labels, taint.blames) if taint else (0, {})
            taint = Taint(np.asarray(fitting.labels + labels), fitting.blames | blames).trimmed()
        elements.hidden, elements.taint = hidden, taint
        tracer.describe(node, elements, tracer.visible_kinds(elements))
        return node

    def _producer(
        self, value: Any, root: Entry | None, known: bool, before: Node | None
    ) -> tuple[Producer | None, Source]:
        place, born = self.place, root and root.born
        if born and not born[1].direct:
            return Producer(born[1].site, born[1].last_line, []), written_by(born[1])
        if before and before.site and before.site.library and place and before.site.line == place.site.line:
            return None, written_by(place)

        owner = root() if root else None

        def matches(other: Any) -> bool:
            return other is value or (
                owner is not None and SORTS[type(other)] in (ARRAY, SPARSE) and root_of(other) is owner
            )

        repeated = place is not None and place.site in self._recorder.passes
        changed = known or bool(born)
        producer = self.frame and find_producer(self.frame, matches, changed=changed, repeated=repeated)
        if producer is None and born and born[0] != "zeros":
            return Producer(born[1].site, born[1].last_line, []), "uninitialized"
        if producer is None:
            return None, "input" if place is None or place.direct else written_by(place)
        return producer, self.source_at(producer, ran=changed)

    def source_at(self, producer: Producer, ran: bool) -> Source:
        """`ran`: the line is known to have run while we recorded."""
        site = producer.site
        text = site.source[site.start : site.end]
        if writes_non_finite(text):
            return "constant"
        if _LOADS.search(text.partition("(")[0]):
            return "input"
        calls = [
            other.library
            for other in self._recorder.passes
            if other and (other.file, other.line) == (site.file, site.line)
        ]
        if any(call and call.package in _MARKS_MISSING for call in calls):
            return "fill"
        return "library" if ran or any(calls) else "input"

    def _read_by(self, producer: Producer | None, site: Site | None, entry: Entry | None) -> list[Node]:
        """The bad values that the unseen code is likely to have been given."""
        if site is None:
            return []
        last_line = producer.last_line if producer else site.line
        arguments = producer.arguments if producer else [] if entry else [other for _, other in self._variables()]
        passed = [holder for holder in self._memory.holders_among(contents(arguments)) if holder.node.origins]
        passed = [holder for holder in passed if entry is None or (holder.root or holder) is not (entry.root or entry)]
        self.ledger.consume(passed)
        # A library's own bounds and markers say nothing of what its compiled part computed.
        read = [
            node
            for node in self.ledger.reads_at(site.file, site.line, last_line)
            if any(o.source == "computed" or not _on_line(o.node.site, site) for o in node.origins)
        ]
        return [*(holder.node for holder in passed), *read]

    def adopt_at(self, value: Any, find: Callable[[], Producer]) -> Holder | None:
        """A variable that the block assigned or handed on, and that no op has looked at since."""
        sort = SORTS[type(value)]
        if sort not in (ARRAY, SCALAR, SPARSE) or not is_inexact(plain(value).dtype):
            return None
        if sort is SCALAR and id(value) in self._memory.scalars:
            return None
        entry = None if sort is SCALAR else self._memory.entry_for(value)
        root = entry and (entry.root or entry)
        if root is not None and (root.shadow or (root.born and root.born[1].direct and root.state is None)):
            return None
        elements = elements_of(value)
        if scan(elements.values) is not None or not tracer.visible_kinds(elements).any():
            return None
        producer = find()
        node = self.node("input", tuple(self._read_by(producer, producer.site, entry)), value, producer.site)
        flow = opaque(tracer.summary_of(node.operands), len(elements.shape))
        tracer.trace(self._recorder, node, elements, flow, self.source_at(producer, ran=True), garbles=False)
        return Held(value, node)

    def rescan(self, holder: Holder, frame: FrameType | None) -> Node:
        value = holder()
        if value is None or isinstance(holder, Held):
            return holder.node
        self.frame = frame
        fresh = self.holder(value)
        self.examine(fresh, value)
        return fresh.node

    def overlap(self, first: Holder, second: Holder) -> bool:
        """Of two holders with one root."""
        if first is second or first.root is None or second.root is None:
            return True
        return first() is not None and second() is not None and np.may_share_memory(plain(first()), plain(second()))

    def holders_among(self, objects: Iterable[Any]) -> list[Holder]:
        return self._memory.holders_among(objects)


def misfits(labels: Array, kinds: Array) -> Array:
    """The elements whose labels do not say what they are."""
    said = labels & KIND_BITS
    return np.asarray((said != kinds) & ((said != GARBAGE) | (kinds != 0)))


def written_by(place: Place) -> Source:
    """What a NaN or Inf is that this call wrote, and did not compute."""
    library = place.site.library
    if place.writes_non_finite:
        return "constant"
    if library is None or _LOADS.search(library.entry):
        return "input"
    return "fill" if library.package in _MARKS_MISSING else "library"


def _on_line(site: Site | None, other: Site) -> bool:
    return site is not None and (site.file, site.line) == (other.file, other.line)
