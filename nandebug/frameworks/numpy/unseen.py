"""NaNs and Infs that no hook saw made: whose line they are put down to, and what they may have been made from."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nandebug.frameworks.numpy.memory import Entry, Held, Memory, root_of
from nandebug.frameworks.numpy.values import ARRAY, SCALAR, SORTS, SPARSE, elements_of, plain
from nandebug.graph import Node, Site
from nandebug.graph.node import Source
from nandebug.graph.values import Array
from nandebug.recording import tracer
from nandebug.recording.blame import Taint
from nandebug.recording.flow import Elements
from nandebug.recording.ledger import MARKS_MISSING
from nandebug.recording.placement import Producer, calls_back, find_producer
from nandebug.recording.places import Place, callee_of, writes_non_finite
from nandebug.recording.recorder import Recorder
from nandebug.recording.scan import is_inexact, scan
from nandebug.recording.variables import contents

if TYPE_CHECKING:
    from nandebug.frameworks.numpy.inputs import Inputs

_NAN_ONLY_FOR_NOTHING = ("mean", "median", "min", "max", "first", "last")
_LOADS = re.compile(r"load|read|fetch|parse|open|from_?(file|text|txt)", re.IGNORECASE)


class Unseen:
    def __init__(self, inputs: "Inputs", recorder: Recorder, memory: Memory) -> None:
        self._inputs = inputs
        self._recorder = recorder
        self._memory = memory

    def adopt(
        self, value: Any, elements: Elements, wrong: Array | None, entry: Entry | None, before: Node | None = None
    ) -> Node:
        """Make an input node for a value whose `wrong` elements are not as we last saw them. None: all of them."""
        inputs, root = self._inputs, entry and (entry.root or entry)
        producer, source = self._producer(value, root, before)
        site = producer.site if producer else inputs.site or (before.site if before else None)
        read = self._read_by(producer, site, entry)
        fitting, overwritten = None, False
        if elements.taint is not None and wrong is not None:
            fitting = Taint(np.asarray(elements.taint.labels * ~wrong), elements.taint.blames).trimmed()
            overwritten = bool((elements.taint.labels * wrong).any())
        library = site.library if site else None
        if library and library.entry in _NAN_ONLY_FOR_NOTHING and (computed := list(filter(_has_computed_nan, read))):
            # A group has no mean if all its values are NaN, so the library's marker stands for those.
            read, fitting, overwritten, wrong = computed, None, False, None
        if before is not None and overwritten:
            read.append(before)  # its bad elements may have moved, as in a shuffle
        node = inputs.input(value, tuple(dict.fromkeys([*([before] if before else []), *read])), root, site)
        node.op = "input"
        if fitting is not None and overwritten:
            _narrow_to_survivors(fitting, elements, node)
        tracer.trace_unexplained(self._recorder, node, elements, wrong, fitting, read, source)
        return node

    def adopt_at(self, value: Any, find: Callable[[], Producer]) -> Held | None:
        """A variable that the block assigned, and that no op has looked at since."""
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
        node = self._inputs.node("input", tuple(self._read_by(producer, producer.site, entry)), value, producer.site)
        source = self._source_at(producer, ran=True)
        tracer.trace_unexplained(self._recorder, node, elements, None, None, node.operands, source)
        return Held(value, node)

    def place_value(self, value: Any) -> tuple[Site, Source] | None:
        """The line that made this very object, if a variable leads to it."""
        # A table holds `np.nan` itself among its settings.
        producer = self._find(
            lambda root: any(other is value for other in contents([root], tables=False)), changed=False
        )
        if producer is None or not producer.site.source[producer.site.start : producer.site.end].strip("[]{}()"):
            return None  # or an empty list, filled later
        return producer.site, self._source_at(producer, ran=False)

    def from_this_line(self, site: Site) -> tuple[Site, Source] | None:
        """No variable holds the number, so if the line calls a library, that is what returned it."""
        calls = [other for other in self._recorder.passes if other and other.library and _on_line(other, site)]
        if not calls or site.library:
            return None
        return calls[-1], "fill" if calls[-1].library and calls[-1].library.package in MARKS_MISSING else "library"

    def _find(self, matches: Callable[[Any], bool], changed: bool) -> Producer | None:
        place, frame = self._inputs.place, self._inputs.frame
        repeated = place is not None and place.site in self._recorder.passes
        return frame and find_producer(frame, matches, changed=changed, repeated=repeated)

    def _producer(self, value: Any, root: Entry | None, before: Node | None) -> tuple[Producer | None, Source]:
        place, born = self._inputs.place, root and root.born
        if born and not born[1].direct:
            return Producer(born[1].site, born[1].last_line, []), written_by(born[1])
        if before and before.site and before.site.library and place and _on_line(before.site, place.site):
            return None, written_by(place)
        owner = root() if root else None

        def matches(other: Any) -> bool:
            is_array = owner is not None and SORTS[type(other)] in (ARRAY, SPARSE)
            return other is value or (is_array and root_of(other) is owner)

        changed = bool(born) or (before is not None and before.nans is not None)
        producer = self._find(lambda holder: any(map(matches, contents([holder]))), changed)
        if producer is not None:
            return producer, self._source_at(producer, ran=changed)
        if born and born[0] != "zeros":
            return Producer(born[1].site, born[1].last_line, []), "uninitialized"
        return None, "input" if place is None or place.direct else written_by(place)

    def _source_at(self, producer: Producer, ran: bool) -> Source:
        """`ran`: the line is known to have run while we recorded."""
        site = producer.site
        text = site.source[site.start : site.end]
        if writes_non_finite(text):
            return "constant"
        if _LOADS.search(text.partition("(")[0]):
            return "input"
        calls = [other.library for other in self._recorder.passes if other and _on_line(other, site)]
        if any(call and call.package in MARKS_MISSING for call in calls):
            return "fill"
        # A call that was given recorded values computed its result. Anything else is data.
        given = self._memory.holders_among(producer.arguments) if text.endswith(")") else []
        return "library" if ran or any(calls) or any(holder.node.op != "input" for holder in given) else "input"

    def _read_by(self, producer: Producer | None, site: Site | None, entry: Entry | None) -> list[Node]:
        """The bad values that the unseen code is likely to have been given."""
        if site is None:
            return []
        named = [] if producer or entry else [other for _, other in self._inputs.variables()]
        holders = self._memory.holders_among(contents(producer.arguments if producer else named))
        own = entry and (entry.root or entry)
        passed = [holder for holder in holders if holder.node.origins and (holder.root or holder) is not own]
        self._inputs.ledger.consume(passed)
        return [*(holder.node for holder in passed), *self.given_to_library(site, producer and producer.last_line)]

    def given_to_library(self, site: Site, last_line: int | None = None) -> list[Node]:
        """A library's own bounds and markers say nothing of what its compiled part computed, so they are left out."""
        lines = site.file, site.line, last_line or site.line
        returned = self._inputs.ledger.made_under(*lines) if calls_back(site.file, site.line) else []
        return [
            node
            for node in (*self._inputs.ledger.reads_at(*lines), *returned)
            if any(o.source in ("computed", "input") or not _on_line(o.node.site, site) for o in node.origins)
        ]


def written_by(place: Place) -> Source:
    """What a NaN or Inf is that this call wrote, and did not compute."""
    library = place.site.library
    if _LOADS.search(callee_of(place.site) or ""):
        return "input"
    if place.writes_non_finite:
        return "constant"
    if library is None:
        return "input"
    return "fill" if library.package in MARKS_MISSING else "library"


def _narrow_to_survivors(fitting: Taint, elements: Elements, node: Node) -> None:
    """A library fills a buffer with NaN for compiled code to overwrite. Only what is left is the origin."""
    for label, blame in fitting.blames.items():
        for origin in blame.origins:
            filled = origin.source in ("fill", "library") and origin.count == node.size
            if filled and node.site and _on_line(origin.node.site, node.site):
                chosen = fitting.labels == label
                origin.node = node
                origin.index, origin.count = tracer.first_position(elements, chosen), int(chosen.sum())


def _has_computed_nan(node: Node) -> bool:
    return any(origin.kind == "nan" and origin.source == "computed" for origin in node.origins)


def _on_line(site: Site | None, other: Site) -> bool:
    return site is not None and (site.file, site.line) == (other.file, other.line)
