"""Turning torch ops into nodes. Each is taken to be clean until `Tracing` has looked at it."""

import cmath
import math
from collections.abc import Iterable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch

from nandebug.frameworks.numpy.memory import Held
from nandebug.frameworks.numpy.observer import Observer
from nandebug.frameworks.torch import private
from nandebug.frameworks.torch.backlog import Backlog
from nandebug.frameworks.torch.blocks import Block, Blocks, Mark, Ref, layout_of, overlap
from nandebug.frameworks.torch.catalog import Action, Op, takes_number
from nandebug.frameworks.torch.shortcut import Shortcut, Target
from nandebug.frameworks.torch.sites import Sites
from nandebug.frameworks.torch.steps import Number, Output, Step
from nandebug.frameworks.torch.tensors import (
    answers_at_once,
    dense_part,
    number_type,
    squares_or_norm,
    tensors_in,
    to_array,
)
from nandebug.frameworks.torch.tracing import Tracing
from nandebug.frameworks.torch.training import Training
from nandebug.graph import Node, ops
from nandebug.recording.places import Place, callee_of
from nandebug.recording.scan import LAZY_SIZE, SMALL

_TAKES_A_PART = {"getitem", "index_select", "gather", "embedding", "split", "take"}


class TorchObserver:
    def __init__(self, host: Observer) -> None:
        self.host = host  # has the lock, the recorder and the ledger, which serve NumPy too
        self.recorder = host.recorder
        self.blocks = Blocks()
        self.sites = Sites()
        self.tracing = Tracing(host, self.blocks)
        self.backlog = Backlog(self.tracing.trace)
        self.training = Training(self)
        self.shortcut = None if self.recorder.keeps_values else Shortcut(self)
        self._collective: Node | None = None  # the latest

    def before(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None, place: Place | None = None
    ) -> list[Step]:
        place = place or self.sites.place(op.name, frame, args, op.aten)
        if place is None:
            return []
        self.host.inputs.place, self.host.inputs.frame = place, frame
        self.backlog.flush_if_full()
        names = op.arguments or map(str, range(len(args)))
        named = dict(zip(names, args, strict=False)) | kwargs
        if not op.each:
            return [self._step(op, named, place)]
        count = len(args[0])
        lists = {name for name, each in named.items() if isinstance(each, list | tuple) and len(each) == count}
        items = ({name: each[i] if name in lists else each for name, each in named.items()} for i in range(count))
        places = [place, *(self.sites.again() for _ in range(count - 1))]
        return [self._step(op, item, each) for item, each in zip(items, places, strict=False)]

    def after_all(
        self,
        op: Op,
        call: tuple[tuple[Any, ...], dict[str, Any], FrameType | None, Place],
        targets: Sequence[Target],
        result: Any,
        seconds: float,
    ) -> None:
        """The shortcut let the op run, and then declined its output. `targets` have what it overwrote."""
        steps = self.before(op, *call)
        for block, _, copy in targets:
            for ref in (ref for ref in steps[0].reads if ref.block is block):
                ref.tensor = None if copy is None else copy.as_strided(ref.layout[1], ref.layout[2], ref.layout[0])
        self.after(steps, result, seconds, call[2])

    def _step(self, op: Op, named: dict[str, Any], place: Place) -> Step:
        step = Step(op, place, self.recorder.next_id)
        writes = op.written_by(named)
        for name, argument in named.items():
            written = name in writes
            if name not in op.unread or written:
                step.named[name] = self._operand(step, op, name, argument, written)
        for _, target in step.targets:
            block = target.block
            doomed = [ref for ref in step.reads if ref.block is block]
            on_cpu = target.tensor is not None and answers_at_once(target.tensor)
            trusted = on_cpu and op.name in ops.SELF_EVIDENT and not (block.shadows or block.unseen or block.waiting)
            if trusted and math.prod(target.layout[1]) > SMALL:
                for ref in doomed:
                    ref.tensor = None
            else:
                self.backlog.preserve(block, doomed)
        return step

    def _operand(self, step: Step, op: Op, name: str, argument: Any, written: bool) -> Any:
        if isinstance(argument, torch.Tensor):
            read = name not in op.unread
            ref = self.ref(argument, step.place, scan=read, lazily=op.name in _TAKES_A_PART)
            if ref is not None and read:
                step.reads.append(ref)
            if ref is not None and written:
                step.targets.append((name, ref.twin()))
            return ref
        if isinstance(argument, list | tuple):
            return [self._operand(step, op, name, item, written) for item in argument]
        is_number = type(argument) in (int, float, complex) and name not in ("ord", "p")
        if is_number and (not cmath.isfinite(argument) or takes_number(op, name)):
            held = self._scalar_behind(argument, step.place) or self.host.inputs.holder(argument)
            step.numbers.append(Number(argument, held))
            return step.numbers[-1]
        return argument

    def _scalar_behind(self, number: Any, place: Place) -> Held | None:
        """torch hands us a new Python number in place of the NumPy scalar, or the `item()`, that it was given."""
        # A library's Inf is its own mask or bound. Its NaN was given to it, as a learning rate may be.
        if cmath.isfinite(number) or place.writes_non_finite or not (place.direct or cmath.isnan(number)):
            return None
        scalars = self.host.memory.scalars
        named = [scalars.get(id(value)) for _, value in self.host.inputs.variables()]
        unnamed = [held for held in scalars.values() if held.node.site and held.node.site.line == place.site.line]
        alike = (held for held in (*named, *reversed(unnamed)) if held and held.blame)
        return next((held for held in alike if bool(held.node.nans) == cmath.isnan(number)), None)

    def locate(self, tensor: torch.Tensor) -> Ref | None:
        """Its block and layout, with no node yet."""
        dense = dense_part(tensor)
        if dense is None:
            return None
        block = self.blocks.find(dense) or self.blocks.add(dense)
        indices = None if dense is tensor else partial(private.stored_indices, tensor.detach())
        return Ref(block, layout_of(dense), dense, tuple(tensor.shape), indices)

    def ref(self, tensor: torch.Tensor, place: Place, *, scan: bool = True, lazily: bool = False) -> Ref | None:
        ref = self.locate(tensor)
        if ref is None:
            return None
        block = ref.block
        node = block.views.get(ref.layout)
        if node is None or node.shape != ref.shape:
            step, parent = Step(None, place, self.recorder.next_id), block.state
            output = Output(ref.twin(), is_view=parent is not None)
            node = self._node("view" if parent else "input", (parent,) if parent else (), output.ref, place)
            block.remember(ref.layout, node)
            if parent is not None:
                node.view_of, node.norm = 0, parent.norm if parent.size == node.size else None
            elif block.covers(ref.layout):
                block.state, block.whole = node, ref.layout
            if parent is None:
                self.host.inputs.name_by_variable(tensor, node)
                if self._collective and not self.sites.path_of(tensor) and _awaits(self.host.inputs.frame, place):
                    block.unseen = "collective", self._collective  # the backend's own buffer for the result
                if scan and not (lazily and node.size > LAZY_SIZE and not self.recorder.keeps_values):
                    self._check(output)
                else:
                    node.nans = node.infs = None
            step.outputs.append(output)
            self.tracing.meeting = tensor
            self.backlog.add(step)
            self.tracing.meeting = None
        if not node.named_by_user and (name := self.sites.path_of(tensor)):
            node.name = name
        ref.node = node
        return ref

    def _node(self, op: str, operands: tuple[Node, ...], ref: Ref, place: Place) -> Node:
        ref.node = self.recorder.add(op, operands, ref.shape, number_type(ref.layout[3]), place.site)
        return ref.node

    def _check(self, output: Output) -> None:
        tensor = output.ref.tensor
        assert tensor is not None
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() and output.ref.block.nbytes:
            output.check, output.power = squares_or_norm(tensor)

    def after(self, steps: list[Step], result: Any, seconds: float, frame: FrameType | None) -> None:
        for position, step in enumerate(steps):
            op = step.op
            assert op is not None
            self.host.inputs.place, self.host.inputs.frame = step.place, frame
            if op.action is Action.NUMBER:
                if not self.backlog.is_ready(step.reads):
                    self.backlog.flush()
                for ref in (ref for ref in step.reads if ref.node.origins):
                    self.host.inputs.name_by_variable(ref.tensor, ref.node)
                self.tracing.left(step.reads, "number", step.place, result)
                continue
            returned = list(tensors_in(result[position] if op.each and result else result))
            self._add_outputs(step, op, returned, seconds / len(steps))
            if step.outputs or step.reads:
                self.backlog.add(step)
        if steps and steps[0].op and steps[0].op.action is Action.UNSCALE:
            self.backlog.flush()
            self.training.unscaled(steps)

    def _add_outputs(self, step: Step, op: Op, returned: list[torch.Tensor], seconds: float) -> None:
        collective = op.action is Action.COLLECTIVE
        refs = [ref for tensor in returned if (ref := self.locate(tensor))]
        written = [ref.block for _, ref in step.targets]
        # A collective writes its arguments without saying so, and an op with `out=` may have resized that.
        outputs = [Output(ref) for ref in refs if ref.block not in written]
        for name, target in step.targets:
            current = next((ref for ref in refs if ref.block is target.block), target)
            storage = target.block()
            if storage is not None and target.block.nbytes == storage.nbytes() and not target.indices:
                outputs.append(Output(current, name))
        for output in outputs:
            shared = any(ref.block is output.ref.block for ref in step.reads)
            output.is_view = shared and output.name is None and not collective
        # `detach` and the like give the very same value.
        outputs = [each for each in outputs if not (each.is_view and each.ref.block.holds(each.ref))]
        if not outputs:
            step.reads = step.reads if not refs else []
            return
        self._add_nodes(step, op, outputs, seconds)

    def _add_nodes(self, step: Step, op: Op, outputs: list[Output], seconds: float) -> None:
        recorder = self.recorder
        inputs = [each for argument in step.named.values() for each in _operands_in(argument)]
        operands = tuple([each.node for each in inputs])
        step.spare_ids = range(recorder.next_id, recorder.next_id + len(step.reads))
        recorder.next_id += len(step.reads)
        recorder.count_op(step.place.site, operands)
        # An optimizer's op is not counted on the steps that are recorded whole.
        steps = self.training.steps[step.place.point] if step.place.site.phase == "optimizer" else 0
        step.iteration = max(recorder.passes[step.place.site].count, steps)
        name = op.name_given(step.named.get("alpha"))
        for position, output in enumerate(outputs):
            ref, block = output.ref, output.ref.block
            node = self._node(name, operands, ref, step.place)
            node.seconds = seconds / len(outputs)
            node.output = op.output_number(position, len(outputs))
            source = next((i for i, each in enumerate(inputs) if getattr(each, "block", None) is block), None)
            if output.is_view and source is not None:
                node.view_of, parent = source, operands[source]
                node.norm = parent.norm if parent.size == node.size else None
                block.remember(ref.layout, node)
                if parent.nans is None and node.size <= SMALL and block.unseen is None:
                    self._check(output)
                continue
            if output.name is not None:
                node.destroys = source
                node.name = None if source is None else operands[source].name
            is_note = op.keeps_notes and position > 0 and output.name is None
            unseen = "note" if is_note else {Action.ALLOCATE: "empty", Action.COLLECTIVE: "collective"}.get(op.action)
            if unseen:
                node.nans = node.infs = None
                node.internal = is_note
            else:
                self._check(output)
            self._commit(output, step.place, unseen)
        step.outputs = outputs

    def _commit(self, output: Output, place: Place, unseen: str | None) -> None:
        ref, block, node = output.ref, output.ref.block, output.ref.node
        if block.covers(ref.layout):
            block.replace(ref.layout, node)
        else:
            block.views = {layout: each for layout, each in block.views.items() if not overlap(layout, ref.layout)}
            if (before := block.state) is not None and block.whole is not None:
                update = self.recorder.add("update", (before, node), before.shape, before.number_type, place.site)
                update.destroys, update.name = 0, before.name
                if before.nans is None:
                    update.nans = update.infs = None
                block.state = block.views[block.whole] = output.update = update
        block.views[ref.layout] = node
        if unseen:
            block.unseen = unseen, node
        if unseen == "collective":
            self._collective = node

    def failed(self, steps: list[Step]) -> None:
        """The op raised. If that ends the program, its arguments are results."""
        self.backlog.flush()
        for step in steps:
            self.tracing.read(step)

    def look_at(self, tensor: torch.Tensor, place: Place) -> Ref | None:
        """For a tensor that leaves by some way other than an op. Its node is up to date afterwards."""
        ref = self.ref(private.local_part(tensor), place)
        self.backlog.flush()
        if ref is not None and (ref.node.nans is None or ref.block.unseen):
            self.tracing.examine(ref, None)
        return ref

    def name(self, value: Any, name: str, place: Place | None) -> bool:
        with private.without_modes(), private.without_overrides():
            ref = self.look_at(value, place) if isinstance(value, torch.Tensor) and place else None
        if ref is not None:
            ref.node.name, ref.node.named_by_user = name, True
        return ref is not None

    def copy_of(self, value: Any, after_step: bool) -> Any:
        if after_step or not isinstance(value, torch.Tensor):
            return None
        with private.without_modes(), private.without_overrides():
            return to_array(value) if dense_part(value) is value else None

    # What the ledger asks of a framework.

    def owns(self, holder: Any) -> bool:
        return isinstance(holder, Mark | Block)

    def rescan(self, holder: Mark, frame: FrameType | None) -> Node:
        return holder.node

    def overlap(self, first: Mark | Block, second: Mark) -> bool:
        return isinstance(first, Block) or overlap(first.layout, second.layout)

    def holders_among(self, objects: Iterable[Any]) -> list[Mark]:
        marks = []
        with private.without_modes(), private.without_overrides():
            for item in objects:
                dense = dense_part(private.local_part(item)) if issubclass(type(item), torch.Tensor) else None
                if dense is not None and (block := self.blocks.find(dense)):
                    node = block.views.get(layout := layout_of(dense), block.state)
                    marks += [Mark(block, layout, node)] if node else []
        return marks


def _awaits(frame: FrameType | None, place: Place) -> bool:
    module = str(frame.f_globals.get("__name__")) if frame else ""
    return module.startswith("torch.distributed") or callee_of(place.site) == "wait"


def _operands_in(argument: Any) -> list[Ref | Number]:
    if isinstance(argument, list):
        return [each for item in argument for each in _operands_in(item)]
    return [argument] if isinstance(argument, Ref | Number) else []
