"""Turning calls of compiled code into nodes. A call whose outputs are finite costs one scan of them."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import jax
import numpy as np

from nandebug.frameworks.jax.arrays import Arrays, Held, Lent, is_array, number_type
from nandebug.frameworks.jax.calls import Call
from nandebug.frameworks.jax.catalog import op_named
from nandebug.frameworks.jax.inside import Inside
from nandebug.frameworks.jax.operands import Operands
from nandebug.frameworks.jax.sites import Scope, scope_of_call, transforming_frame
from nandebug.frameworks.numpy.observer import Observer
from nandebug.graph import Node, Site, ops
from nandebug.graph.node import How
from nandebug.recording import tracer
from nandebug.recording.builder import Builder
from nandebug.recording.frames import Role, code_of, point_of
from nandebug.recording.places import Place, place_of

_MAX_NAMED = 256


class JaxObserver:
    def __init__(self, host: Observer) -> None:
        self.host = host  # has the lock, the recorder and the ledger, which serve NumPy too
        self.recorder = host.recorder
        self.arrays = Arrays()
        builder = Builder(self.recorder)
        self.operands = Operands(host, self.arrays, builder)
        self._inside = Inside(builder, self.operands, host.ledger)

    def returned(self, call: Call) -> None:
        scope = scope_of_call()
        place = self._arrive(call.frame, scope) if scope else None
        if scope is None or place is None:
            return
        op, recorder = op_named(call.name), self.recorder
        site = scope.site(op, len(call.outputs))
        holders = self.operands.holders(jax.tree.leaves(call.given), site, call.spares)
        met_bad = None in call.norms or call.log.showed_bad or any(holder.node.origins for holder in holders)
        found = None
        if met_bad or recorder.keeps_history or recorder.strict:
            found = self._inside.explain(call, scope, site)
        operands = tuple([holder.node for holder in holders])
        nodes = [each.node for each in found] if found is not None else self._whole(call, op, operands, site)
        # There is no op for a branch to read a comparison with, so its operand stays unread in its place.
        decides = len(nodes) == 1 and op in ops.GARBLES | ops.EQUALITIES and _is_truth(call.outputs[0])
        self._read(op, holders, place, consumes=not decides)
        by_user = code_of(call.frame).role is Role.USER
        names = _leaf_names(scope.spot.site.target, call) if by_user else []
        for position, (output, node) in enumerate(zip(call.outputs, nodes, strict=True)):
            assert node is not None
            if names and not node.named_by_user and not (found and node in operands):
                node.name = names[position] or node.name
            if is_array(output):
                held = self.arrays.find(output) or self.arrays.hold(
                    output, node, found[position].taint if found else None
                )
                if node.origins and not decides:
                    # The backward pass computes only what leads to a gradient, so what it leaves unread is one.
                    made_at = place.variant(direct=True) if scope.backward else place
                    self.host.ledger.made(held, made_at, call.frame if place.direct else None)
        if met_bad and found is None and nodes and nodes[0] and op not in ops.TESTS:
            tracer.note_drops(nodes[0], operands)

    def _whole(self, call: Call, op: str, operands: tuple[Node, ...], site: Site) -> list[Any]:
        recorder, several = self.recorder, len(call.outputs) > 1
        recorder.count_op(site, operands)
        nodes = []
        for position, (output, norm) in enumerate(zip(call.outputs, call.norms, strict=True)):
            node = recorder.add(op, operands, getattr(output, "shape", ()), number_type(output), site)
            node.seconds, node.output = call.seconds / len(call.outputs), position if several else None
            self.operands.keep(node, output, norm)
            nodes.append(node)
        return nodes

    def failed(self, call: Call) -> None:
        """If that ends the program, its arguments are results."""
        if (scope := scope_of_call()) and (place := self._arrive(call.frame, scope)):
            self._read(op_named(call.name), self.holders_among(jax.tree.leaves(call.given)), place)

    def _arrive(self, frame: FrameType, scope: Scope | None = None) -> Place | None:
        """Under `grad` or `vmap`, values are that call's own business until it returns them."""
        inner = transforming_frame(frame) if scope and (scope.differentiated or scope.mapped) else None
        place = place_of(inner or frame, point_of(inner or frame))
        if place and scope and not (inner or place.direct or scope.spot.site.library):
            place = place.variant(direct=True)
        self.host.arrive(place, frame)
        return place

    def _read(self, op: str, holders: list[Any], place: Place, consumes: bool = True) -> None:
        if tainted := [holder for holder in holders if holder.node.origins]:
            self.host.ledger.read(op, tainted, place, self.host.inputs.frame, consumes=consumes)
            if consumes and op not in ops.TESTS | ops.EQUALITIES:
                self.host.ledger.consume([each.lent for each in tainted if isinstance(each, Held) and each.lent])

    def _look_at(self, array: Any, place: Place) -> Held:
        held = self.arrays.find(array) or self.operands.meet(array, place.site)
        if held.node.nans is None:
            self.operands.scan_input(held, array)
        return held

    def left(self, array: Any, how: How, result: Any, frame: FrameType) -> None:
        """It was printed, saved, or turned into `result`."""
        if not array.is_deleted() and (place := self._arrive(frame)):
            held, host = self._look_at(array, place), self.host
            self.recorder.ops += 1
            if held.node.origins:
                host.inputs.name_by_variable(array, held.node)
            host.ledger.left(held, how, place, frame)
            if held.taint and how == "number":
                host.escape(held.node, result, held.taint, place)

    def to_numpy(self, array: Any, result: Any, frame: FrameType) -> None:
        place = self._arrive(frame)
        if place is None or type(result) is not np.ndarray or number_type(array) is None:
            return
        held = self._look_at(array, place)
        self._read("array", [held], place)
        self.operands.hand_to_numpy("numpy", held.node, result, held.taint, place)
        if (entry := self.host.memory.find(result)) and entry.root is None and entry.node.origins:
            held.lent = Lent(held, entry)
            self.host.ledger.made(held.lent, place, frame)

    def from_numpy(self, given: Any, result: Any, frame: FrameType) -> None:
        """JAX gave a NumPy value or a Python float its own type."""
        if place := self._arrive(frame):
            self._read("array", self.operands.converted(given, result, place), place)

    def handed_over(self, array: Any, *_: Any) -> None:
        """To a function that closes over it, or to another library."""
        if held := self.arrays.find(array):
            self.host.ledger.consume([held])

    def name(self, value: Any, name: str, place: Place | None) -> bool:
        if is_array(value) and place and not value.is_deleted():
            node = self._look_at(value, place).node
            node.name, node.named_by_user = name, True
        return isinstance(value, jax.Array | jax.core.Tracer)

    def copy_of(self, value: Any, after_step: bool) -> Any:
        readable = after_step and is_array(value) and not value.is_deleted() and number_type(value)
        return np.array(value) if readable else None

    # What the ledger asks of a framework.

    def owns(self, holder: Any) -> bool:
        return isinstance(holder, Held | Lent)

    def rescan(self, holder: Held | Lent, frame: FrameType | None) -> Node:
        return holder.node

    def overlap(self, first: Held | Lent, second: Held | Lent) -> bool:
        return first is second

    def holders_among(self, objects: Iterable[Any]) -> list[Held]:
        return [held for item in objects if (held := self.arrays.find(item))]


def _is_truth(output: Any) -> bool:
    return number_type(output) is np.bool_ and not output.shape


_names: dict[object, list[str]] = {}


def _leaf_names(target: str | None, call: Call) -> list[str]:
    """`params['w']` and `loss`, for `params, loss = step(...)`."""
    if target is None:
        return []
    key = target, call.structure
    if (names := _names.get(key)) is None:
        targets = target.split(",")
        parts = call.result if len(targets) > 1 else [call.result]
        names = []
        if isinstance(parts, tuple | list) and len(parts) == len(targets):
            for name, part in zip(targets, parts, strict=True):
                paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(part)]
                names += [name.strip("_") and name + path for path in paths]
        if len(_names) > _MAX_NAMED:
            _names.clear()
        _names[key] = names
    return names
