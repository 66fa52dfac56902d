"""One torch op, from the moment that it runs until it has been traced."""

from typing import Any

import torch

from nandebug.frameworks.torch.blocks import Ref
from nandebug.frameworks.torch.catalog import Op
from nandebug.graph import Node
from nandebug.recording.places import Place
from nandebug.recording.recorder import allowing


class Number:
    """A Python number that an op computes with."""

    __slots__ = ("held", "node", "value")

    def __init__(self, value: Any, held: Any) -> None:
        self.value = value
        self.held = held
        self.node: Node = held.node


class Output:
    __slots__ = ("check", "is_view", "name", "power", "ref", "update")

    def __init__(self, ref: Ref, name: str | None = None, is_view: bool = False) -> None:
        self.ref = ref
        self.name = name  # of the argument that it overwrote
        self.is_view = is_view
        self.check: torch.Tensor | None = None  # not finite if the output is not
        self.power = 1.0
        self.update: Node | None = None  # for its block, when it is a part of that


class Step:
    """`op` is None where a tensor that no recorded op made is first met."""

    def __init__(self, op: Op | None, place: Place, first_id: int) -> None:
        self.op = op
        self.place = place
        self.first_id = first_id
        self.allowed = allowing.get()
        self.iteration = 1
        self.named: dict[str, Any] = {}  # the arguments, with a `Ref` or a `Number` for each operand
        self.reads: list[Ref] = []
        self.numbers: list[Number] = []
        self.targets: list[tuple[str, Ref]] = []
        self.outputs: list[Output] = []
        # Below those of its outputs, for an operand that turns out to have changed unseen.
        self.spare_ids: range = range(0)
