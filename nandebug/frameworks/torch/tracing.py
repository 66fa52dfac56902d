"""Following the bad elements through a torch op. Only an op that has met one costs more than a glance."""

import math
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from nandebug.frameworks.numpy.observer import Observer
from nandebug.frameworks.torch.blocks import Blocks, Mark, Ref
from nandebug.frameworks.torch.catalog import Action, Op
from nandebug.frameworks.torch.flows import flow_of
from nandebug.frameworks.torch.steps import Number, Output, Step
from nandebug.frameworks.torch.tensors import coordinates, look_into, to_array
from nandebug.graph import Node, Origin, ops
from nandebug.graph.node import How, Source
from nandebug.graph.values import Sparse
from nandebug.recording import shadow, tracer, workers
from nandebug.recording.blame import GARBAGE, KIND_BITS, Taint, blame_for, fits, misfits, sole_kind
from nandebug.recording.flow import Elements
from nandebug.recording.ledger import made_in
from nandebug.recording.places import Place, callee_of
from nandebug.recording.recorder import allowing
from nandebug.recording.scan import INF, kinds_of

# `isfinite` reaches us as `abs`, `ne` and more, none of which the user asked for.
_TESTS = ops.TESTS | {"isclose", "allclose"}
_SKIPS = ops.SKIPS_NAN | {"getitem", "masked_select", "nan_to_num"}


class Tracing:
    def __init__(self, host: Observer, blocks: Blocks) -> None:
        self._host = host
        self._recorder, self._ledger = host.recorder, host.ledger
        self._blocks = blocks
        self.meeting: torch.Tensor | None = None  # a new input, while the frames that may explain it still run
        self.gradients: dict[int, Mark] = {}  # bad, and not yet read
        self.collectives = 0
        self.in_loss: set[Origin] = set()  # of the latest backward pass

    def trace(self, step: Step, checks: list[float | None]) -> None:
        bad = False
        for output, check in zip(step.outputs, checks, strict=True):
            if check is not None and check < math.inf:
                output.ref.node.norm = check**output.power
            bad = bad or not (check is None or check < math.inf)
        ledger = self._ledger
        if ledger.attentive and step.place.site.phase != "backward":
            ledger.step(step.place, self._host.inputs.frame, now=step.first_id)
        collective = step.op is not None and step.op.action is Action.COLLECTIVE
        if collective:
            self.collectives += 1
            self._recorder.rank = self._recorder.rank or workers.rank_and_size()
        if bad or any(ref.block.shadows for ref in (*step.reads, *(output.ref for output in step.outputs))):
            token = allowing.set(step.allowed)
            try:
                self._trace_bad(step, bad)
            finally:
                allowing.reset(token)
        for output in step.outputs:
            self._finish(output, collective)

    def _finish(self, output: Output, collective: bool) -> None:
        ref, node = output.ref, output.ref.node
        if collective:
            node.collective = self.collectives
        viewed = node.operands[node.view_of] if output.is_view and node.view_of is not None else None
        if viewed is not None and viewed.nans is None and output.check is None:
            node.nans = node.infs = None
        known = node.nans is not None and ref.block.nbytes
        if known and ref.tensor is not None and self._recorder.affords(node, ref.tensor.nbytes):
            values = to_array(ref.tensor)
            values.flags.writeable = False
            coords = ref.indices and coordinates(ref.indices(), values.shape)
            node.kept = Sparse(ref.shape, coords, values.ravel()) if ref.indices else values[()]

    def _trace_bad(self, step: Step, bad: bool) -> None:
        op = step.op
        views = all(output.is_view for output in step.outputs)
        if op is None and not views:
            self.examine(step.outputs[0].ref, None, is_new=True)
            return
        if op is not None and op.action is Action.COLLECTIVE:
            self._sent(step)
            return
        if not (bad or views or op is None or self._may_garble(step, op)):
            self._dropped(step, op)
            return
        operands = {} if views and not bad else {id(ref): self.examine(ref, step) for ref in step.reads}
        taints = [self._trace_output(step, output, operands, bad) for output in step.outputs]
        self.read(step)
        for output, taint in zip(step.outputs, taints, strict=True):
            self._store(step, output, taint)

    def _may_garble(self, step: Step, op: Op) -> bool:
        shadows = [each for ref in step.reads for each in ref.block.shadows.values()]
        garbage = any(each.by_kind[GARBAGE] for each in shadows) or any(number.held.blame for number in step.numbers)
        return garbage or op.name == "astype" or op.name in ops.GARBLES or any(out.is_view for out in step.outputs)

    def _dropped(self, step: Step, op: Op) -> None:
        """The outputs are clean, which needs no look at any element."""
        for output in step.outputs:
            if output.ref.node.nans is not None and op.name not in ops.TESTS and not _test_in(step.place):
                tracer.note_drops(output.ref.node, output.ref.node.operands)
        self.read(step)
        for output in step.outputs:
            self._store(step, output, None)

    def _trace_output(self, step: Step, output: Output, operands: dict[int, Elements], bad: bool) -> Taint | None:
        ref, node, op = output.ref, output.ref.node, step.op
        if output.is_view or op is None:
            self._describe_from_labels(node, ref.block.labels(ref.layout))
            tracer.note_drops(node, node.operands)
            return None
        if node.nans is None:
            return None
        elements = self._elements(ref)
        written = [(number, self._number(number, step.place, bad)) for number in step.numbers]
        known = operands | {id(number): each for number, each in written}
        named = {name: _replaced(argument, known) for name, argument in step.named.items()}
        if "batch_norm" in op.aten:
            named["written"] = named.get(output.name or "")
        data = [each for name in step.named for each in _flat(named[name]) if isinstance(each, Elements)]
        flow = flow_of(op, named, data, node.shape)
        to_integer = op.name == "astype" and elements.values.dtype.kind in "iu"
        garbles = step.place.direct and (to_integer or op.name in ops.GARBLES) and not _test_in(step.place)
        made = tracer.trace(self._recorder, node, elements, flow, "computed", garbles, step.iteration)
        for number, constant in written:
            self._log_constant(number.node, constant, node, elements)
        self._remark(output, made)
        if op.name not in ops.TESTS and not _test_in(step.place):
            tracer.note_drops(node, node.operands)
        return elements.taint

    def _remark(self, output: Output, made: list[Origin]) -> None:
        """What only training explains."""
        node = output.ref.node
        for origin in made:
            origin.expected |= origin.inf is not None and origin.inf.expected
        tracer.note_unselected(node)
        for origin in node.origins:
            selector, site = origin.dropped_by or ("", None)
            skipped = selector in _SKIPS and site and site.phase == "forward" and origin not in self.in_loss
            if skipped and node.site and node.site.phase == "backward":
                origin.marks |= {"skipped_too_late"}
            if output.name in ("running_mean", "running_var"):
                origin.marks |= {"poisoned_statistics"}

    def _store(self, step: Step, output: Output, taint: Taint | None) -> None:
        ref, node, block = output.ref, output.ref.node, output.ref.block
        mark = Mark(block, ref.layout, node)
        if not output.is_view:
            self._blocks.store(block, ref.layout, taint)
            if taint is not None:
                array = block.array() if block.array is not None and block.covers(ref.layout) else None
                if array is not None and array.shape == node.shape and array.flags.c_contiguous and step.op:
                    self._host.bring_in("numpy", node, array, taint, step.place, unread=False)
        if output.update is not None and block.whole is not None:
            self._describe_from_labels(output.update, block.labels(block.whole))
            mark = Mark(block, block.whole, output.update)
        self._ledger.consume([block] if output.name else [])  # type: ignore[list-item]
        if not mark.node.origins or step.op is None or _test_in(step.place):
            return
        if step.place.site.phase == "backward":
            self.gradients[id(block)] = mark
        elif not output.is_view or step.place.direct or not block.state or made_in(block.state, step.place):
            place = step.place.variant(direct=True) if block.is_gradient else step.place
            self._ledger.made(mark, place, self._host.inputs.frame)

    def read(self, step: Step) -> None:
        marks = [ref.mark() for ref in step.reads if ref.node.origins]
        holders = [*marks, *(number.held for number in step.numbers if number.held.blame)]
        if holders and step.op is not None:
            for mark in marks:
                self.gradients.pop(id(mark.root), None)
            name = _test_in(step.place) or step.op.name
            self._ledger.read(name, holders, step.place, self._host.inputs.frame)

    def _sent(self, step: Step) -> None:
        """What a collective returns is scanned when it is next read, since it may not have finished."""
        self.read(step)
        for origin in (origin for ref in step.reads for origin in ref.node.origins):
            if origin.source != "collective" and origin.sent is None:
                origin.sent = self.collectives
                self._recorder.keep_origin(origin)
        for output in step.outputs:
            tracer.inherit(output.ref.node, _blames_of(output.ref))

    def left(self, refs: list[Ref], how: How, place: Place, number: Any = None) -> None:
        host = self._host
        self._recorder.ops += 1
        host.arrive(place, host.inputs.frame)
        for ref in refs:
            taint = self.examine(ref, None).taint if ref.block.shadows or ref.node.nans is None else None
            self.gradients.pop(id(ref.block), None)
            mark = ref.mark()
            if isinstance(number, bool) and taint is not None:
                # To branch on a comparison is not to read it: see `Ledger.read`.
                continue
            self._ledger.left(mark, how, place, host.inputs.frame)
            if taint is not None and how == "number":
                host.escape(mark.node, number, taint, place)

    def _elements(self, ref: Ref) -> Elements:
        if ref.tensor is None:
            zeros = np.broadcast_to(np.zeros(()), ref.layout[1])
            return Elements(zeros, ref.layout[1], node=ref.node, destroyed=True)
        values = look_into(ref.tensor) if ref.block.nbytes else np.zeros(ref.layout[1])
        coords = ref.indices and (lambda: coordinates(ref.indices(), values.shape))
        return Elements(values, ref.shape, node=ref.node, coords=coords)

    def examine(self, ref: Ref, reader: Step | None, *, is_new: bool = False) -> Elements:
        """An operand's elements. Bad ones that have no label get an origin, which is never the op that read them."""
        block, elements = ref.block, self._elements(ref)
        sort, maker = block.unseen or (None, None)
        if sort == "note" or elements.destroyed:
            return elements
        taint = block.labels(ref.layout)
        if not (is_new or ref.node.nans is None) and fits(elements.values, taint):
            elements.taint = taint and Taint(shadow.own(taint.labels), taint.blames)
            return elements
        kinds = kinds_of(elements.values)
        wrong = misfits(taint.labels, kinds) if taint else kinds != 0
        elements.taint = taint and Taint(np.array(taint.labels), taint.blames)
        if not wrong.any():
            if is_new or ref.node.nans is None:
                tracer.describe(ref.node, elements, kinds)
            return elements

        before = ref.node
        source: Source = {"empty": "uninitialized", "collective": "collective"}.get(sort or "", "input")  # type: ignore[assignment]
        if not (is_new or before.nans is None):
            ref.node = self._changed(ref, reader)
        node = ref.node
        if source == "input":
            source = self._place_input(node)
        elif maker is not None:
            node.site, node.collective = maker.site, maker.collective
        sent = list(maker.operands) if maker and sort == "collective" else [before] * (node is not before)
        if block.array is not None and block.array.state is not None and block.array.state.origins:
            sent.append(block.array.state)
            self._ledger.consume([block.array])
        fitting = taint and Taint(np.asarray(taint.labels * ~wrong), taint.blames)
        tracer.trace_unexplained(self._recorder, node, elements, wrong, fitting, sent, source)
        self._blocks.store(block, ref.layout, elements.taint)
        elements.node = node
        return elements

    def _changed(self, ref: Ref, reader: Step | None) -> Node:
        """Code that we cannot see, such as a Triton kernel or NumPy, wrote to a tensor that we knew."""
        before, place = ref.node, reader.place if reader else self._host.inputs.place
        node = self._recorder.add("input", (before,), before.shape, before.number_type, place.site if place else None)
        node.name = before.name
        if reader is not None and reader.spare_ids:
            node.id, reader.spare_ids = reader.spare_ids[0], reader.spare_ids[1:]
            for output in reader.outputs:
                user = output.ref.node
                user.operands = tuple(node if operand is before else operand for operand in user.operands)
        if ref.block.views.get(ref.layout) is before:
            ref.block.views[ref.layout] = node
        return node

    def _place_input(self, node: Node) -> Source:
        place = self._host.inputs.place
        if place and node.site is place.site and place.writes_non_finite:
            return "constant"
        found = self._host.inputs.unseen.place_value(self.meeting) if self.meeting is not None else None
        if found is None:
            return "input"
        node.site = replace(found[0], framework="torch")
        return found[1]

    def _describe_from_labels(self, node: Node, taint: Taint | None) -> None:
        if taint is not None and taint.labels.shape == node.shape and (kind := sole_kind(taint.blames)):
            tracer.describe_sole(node, taint, kind)
        elif taint is not None and taint.labels.shape == node.shape:
            kinds = taint.labels & KIND_BITS
            tracer.describe(node, Elements(kinds, node.shape, taint), np.asarray(kinds * (kinds != GARBAGE)))
        elif taint is not None:
            tracer.inherit(node, taint.blames.values())

    def _number(self, number: Number, place: Place, bad: bool) -> Elements:
        elements = Elements(np.asarray(number.value), (), node=number.node)
        kind = int(kinds_of(elements.values))
        if kind and bad:
            # A library's Inf is a mask or a bound, as deliberate as the user's own.
            source: Source = "constant" if place.direct or kind == INF else "library"
            origin = tracer.new_origin(number.node, elements, np.array(True), kind, source)
            blame = number.held.blame or blame_for(kind, [origin])
            elements.taint = Taint(np.array(blame.label, np.int32), {blame.label: blame})
        return elements

    def _log_constant(self, constant: Node, number: Elements, node: Node, output: Elements) -> None:
        if number.taint is not None and not constant.origins:
            blame = number.taint.only
            tracer.log_written(self._recorder, constant, blame.origins[0], blame.label, node, output)


def _test_in(place: Place) -> str | None:
    return name if (name := callee_of(place.site)) in _TESTS else None


def _blames_of(ref: Ref) -> list[Any]:
    taint = ref.block.labels(ref.layout)
    return list(taint.blames.values()) if taint else []


def _replaced(argument: Any, known: dict[int, Elements]) -> Any:
    return (
        [_replaced(item, known) for item in argument]
        if isinstance(argument, list)
        else known.get(id(argument), argument)
    )


def _flat(argument: Any) -> list[Any]:
    return [each for item in argument for each in _flat(item)] if isinstance(argument, list) else [argument]
