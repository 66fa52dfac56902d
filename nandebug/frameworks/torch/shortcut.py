"""The common case on the CPU, in as few steps as it can take: operands with no bad element, and clean outputs.

Anything else is declined, and goes through `TorchObserver.before` and `after`.
"""

from collections.abc import Sequence
from math import inf
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from nandebug.frameworks.torch import private
from nandebug.frameworks.torch.blocks import Block, layout_of
from nandebug.frameworks.torch.catalog import COMPUTES_WITH, READS, Action, Op
from nandebug.frameworks.torch.tensors import NUMBER_TYPES, PLAIN, norm_at_once
from nandebug.graph import Node, ops
from nandebug.recording.places import Place
from nandebug.recording.scan import LAZY_SIZE, SMALL

if TYPE_CHECKING:
    from nandebug.frameworks.torch.observer import TorchObserver

_Tensor, _ALLOCATE = torch.Tensor, Action.ALLOCATE
# What an op overwrites all of: its block, itself, and a copy if one is needed.
Target = tuple[Block, torch.Tensor, torch.Tensor | None]
_SETTINGS = {bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator}


class Shortcut:
    def __init__(self, observer: "TorchObserver") -> None:
        self._host, self._recorder = observer.host, observer.recorder
        self._blocks, self._sites = observer.blocks, observer.sites

    def block_of(self, tensor: torch.Tensor) -> Block | None:
        """If it is known, and nothing in it is bad or waits to be looked at."""
        block = self._blocks.find(tensor) if type(tensor) in PLAIN and private.has_storage(tensor) else None
        return None if block is None or block.shadows or block.waiting else block

    def node_of(self, tensor: torch.Tensor, place: Place, frame: FrameType | None) -> Node | None:
        if not private.has_storage(tensor) or tensor.is_nested:
            return None
        block = self._blocks.find(tensor)
        if block is None:
            return self._input(tensor, place, frame)
        if block.shadows or block.waiting:
            return None
        layout = layout_of(tensor)
        node = block.views.get(layout)
        if node is None:
            parent = block.state
            if parent is None or parent.nans != 0 or layout[3] not in NUMBER_TYPES:
                return None
            node = self._recorder.add("view", (parent,), layout[1], NUMBER_TYPES[layout[3]], place.site)
            node.view_of, node.name = 0, self._sites.path_of(tensor)
            if parent.norm is not None and parent.size == node.size:
                node.norm = parent.norm
            block.remember(layout, node)
        elif node.origins or node.shape != layout[1]:
            return None
        elif type(tensor) is not _Tensor and not node.named_by_user:
            node.name = self._sites.path_of(tensor) or node.name
        return node

    def _input(self, tensor: torch.Tensor, place: Place, frame: FrameType | None) -> Node | None:
        name = self._sites.path_of(tensor)
        # Only a few rows of a data set may be about to be read, and a collective may still be writing.
        if name is None and place.site.phase != "optimizer" and (tensor.numel() > LAZY_SIZE or self._recorder.rank):
            return None
        norm = norm_at_once(tensor)
        if not norm < inf:
            return None
        layout = layout_of(tensor)
        node = self._recorder.add("input", (), layout[1], NUMBER_TYPES[layout[3]], place.site)
        node.name, node.norm = name, norm if norm >= 0 else None
        self._blocks.add(tensor).take(layout, node)
        if name is None and place.site.phase != "optimizer":
            inputs = self._host.inputs
            inputs.place, inputs.frame = place, frame
            inputs.name_by_variable(tensor, node)
            inputs.frame = None
        return node

    def operands(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any] | None, place: Place, frame: FrameType | None
    ) -> list[Node] | None:
        """Before the op runs."""
        nodes = []
        for arg, use in zip(args, op.uses, strict=False):
            cls = type(arg)
            if cls in PLAIN:
                if use & READS:
                    if (node := self.node_of(arg, place, frame)) is None:
                        return None
                    nodes.append(node)
            elif cls is int or cls is float:
                if arg - arg != 0:
                    return None
                if use & COMPUTES_WITH:
                    nodes.append(self._host.inputs.constant(arg).node)
            elif cls is list:
                for item in arg:
                    if type(item) in PLAIN and (node := self.node_of(item, place, frame)):
                        nodes.append(node)
                    elif not _is_setting(item):
                        return None
            elif cls not in _SETTINGS:
                return None
        return None if kwargs and not all(map(_is_setting, kwargs.values())) else nodes

    def targets(self, op: Op, args: tuple[Any, ...]) -> list[Target] | None:
        named = {} if op.in_place else dict(zip(op.arguments, args, strict=False))
        written = args[:1] if op.in_place else [named[name] for name in op.written_by(named) if named[name] is not None]
        scales = op.name == "divide" and type(args[1]) is float and args[1] != 0
        targets = []
        for tensor in written:
            block = self.block_of(tensor)
            if block is None or block.state is None or not tensor.is_cpu or layout_of(tensor) != block.whole:
                return None
            known = (scales or op.name in ops.SELF_EVIDENT) and not block.unseen and tensor.numel() > SMALL
            targets.append((block, tensor, None if known or not op.uses[0] & READS else tensor.clone()))
        return targets

    def wrote(self, op: Op, name: str, target: Target, nodes: list[Node], place: Place, seconds: float) -> bool:
        block, tensor, _ = target
        norm, before, layout = norm_at_once(tensor), block.state, block.whole
        if not norm < inf or before is None or layout is None or layout_of(tensor) != layout:
            return False
        operands = tuple(nodes) if op.uses[0] & READS else (before, *nodes)
        node = self._recorder.add_op(name, operands, layout[1], NUMBER_TYPES[layout[3]], place.site, seconds, norm)
        node.destroys, node.name = 0, before.name
        block.replace(layout, node)
        return True

    def viewed(self, op: Op, result: Any, nodes: list[Node], place: Place, seconds: float) -> bool:
        block = self.block_of(result)
        if block is None or nodes[0].nans is None or result.dtype not in NUMBER_TYPES or result.is_nested:
            return False
        layout, parent = layout_of(result), nodes[0]
        if layout not in block.views:
            scalar = NUMBER_TYPES[layout[3]]
            node = self._recorder.add_op(op.name, tuple(nodes), layout[1], scalar, place.site, seconds, -1.0)
            node.view_of, node.norm = 0, parent.norm if parent.size == node.size else None
            block.remember(layout, node)
        return True

    def returned(
        self, op: Op, name: str, result: torch.Tensor, nodes: list[Node], place: Place, seconds: float
    ) -> bool:
        allocates = op.action is _ALLOCATE
        norm = norm_at_once(result, not allocates)
        if not norm < inf or self._blocks.find(result) is not None:
            return False
        layout, block = layout_of(result), self._blocks.add(result)
        node = self._recorder.add_op(name, tuple(nodes), layout[1], NUMBER_TYPES[layout[3]], place.site, seconds, norm)
        block.take(layout, node)
        if allocates:
            node.nans = node.infs = None
            block.unseen = "empty", node
        return True

    def returned_several(
        self, op: Op, name: str, result: Any, targets: Sequence[Target], nodes: list[Node], place: Place, seconds: float
    ) -> bool:
        """`targets` were written besides, as batch normalisation's running statistics are."""
        blocks, recorder, operands = self._blocks, self._recorder, tuple(nodes)
        tensors = [each for each in result if each is not None] if type(result) is tuple else []
        if not tensors or any([type(each) is not _Tensor for each in tensors]):  # noqa: C419  A list is quicker.
            return False
        norms = [norm_at_once(each, not (op.keeps_notes and number)) for number, each in enumerate(tensors)]
        norms += [norm_at_once(tensor) for _, tensor, _ in targets]
        storages = {id(each.untyped_storage()) for each in tensors} if sum(norms) < inf else ()
        if len(storages) < len(tensors) or any(map(blocks.find, tensors)):
            return False
        recorder.count_op(place.site, operands)
        for position, (block, tensor, _) in enumerate([*[(None, each, None) for each in tensors], *targets]):
            layout, norm = layout_of(tensor), norms[position]
            node = recorder.add(name, operands, layout[1], NUMBER_TYPES[layout[3]], place.site)
            node.seconds, node.norm = seconds / len(norms), norm if norm >= 0 else None
            node.output = op.output_number(position, len(norms))
            if block is not None and block.state is not None:
                node.destroys, node.name = operands.index(block.state), block.state.name
                block.replace(layout, node)
                continue
            (block := blocks.add(tensor)).take(layout, node)
            if op.keeps_notes and position:
                node.nans = node.infs = None
                node.internal, block.unseen = True, ("note", node)
        return True


def _is_setting(value: Any) -> bool:
    cls = type(value)
    return cls is int or cls in _SETTINGS or (cls is float and value - value == 0)
