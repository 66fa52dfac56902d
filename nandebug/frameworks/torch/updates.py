"""An Adam or SGD update that cannot make a NaN or an Inf is recorded as one op for each weight.

Such updates are half the ops of a training step. With every tensor's norm at most `_LARGE`, each setting at most
`_SETTING`, and eps at least 1 / `_LARGE`, no term of either formula passes 1e37, and no divisor is 0.
"""

from collections.abc import Callable
from math import inf
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from nandebug.frameworks.torch.blocks import Block
from nandebug.frameworks.torch.tensors import PLAIN, norm_at_once
from nandebug.graph import Node
from nandebug.recording.places import Place

if TYPE_CHECKING:
    from nandebug.frameworks.torch.observer import TorchObserver

_LARGE, _SETTING, _BETA = 1e12, 1e3, 1 - 1e-6
_WIDE_RANGE = (torch.float32, torch.float64, torch.bfloat16)
_UNPROVEN = ("capturable", "differentiable", "has_complex", "has_sparse_grad")

# Each takes lists: the weights, their gradients, and then so many of state. Adam's step counts follow those.
STATE_LISTS: dict[Callable[..., Any], int] = {adam: 3, sgd: 1}


class Update(NamedTuple):
    """Of one weight."""

    weight: torch.Tensor
    operands: tuple[Node, ...]  # the weight, its gradient and its state
    blocks: list[Block]


def _tame(settings: dict[str, Any]) -> bool:
    for name, value in settings.items():
        if isinstance(value, torch.Tensor) or (value and name in _UNPROVEN):
            return False
        if value and not 0 <= value <= (_BETA if name.startswith("beta") else _SETTING):
            return False
    return bool(settings.get("eps", 1) * _LARGE >= 1)


def plan(
    observer: "TorchObserver", lists: tuple[list[Any], ...], settings: dict[str, Any], place: Place, frame: FrameType
) -> list[Update] | None:
    """None unless the update is certain to be clean."""
    shortcut = observer.shortcut
    if shortcut is None or observer.backlog.steps or not _tame(settings):
        return None
    updates = []
    for tensors in zip(*filter(None, lists), strict=True):
        nodes, blocks = [], []
        for position, tensor in enumerate(tensors):
            if tensor is None:
                continue  # SGD's momentum, before its first step
            if type(tensor) not in PLAIN or tensor.dtype not in _WIDE_RANGE or not tensor.is_cpu:
                return None
            node, block = shortcut.node_of(tensor, place, frame), shortcut.block_of(tensor)
            if node is None or block is None:
                return None
            # Code that we cannot see may have written to a gradient since it was scanned, as DDP's does.
            norm = norm_at_once(tensor) if node.norm is None or block.unseen else node.norm
            if not norm <= _LARGE or (position != 1 and block.state is not node):
                return None
            nodes.append(node)
            blocks.append(block)
        updates.append(Update(tensors[0], tuple(nodes), blocks))
    return updates


def record(observer: "TorchObserver", op: str, updates: list[Update], place: Place, seconds: float) -> None:
    recorder, sites = observer.recorder, observer.sites
    for number, (weight, operands, blocks) in enumerate(updates):
        place = sites.again() if number else place
        norm = norm_at_once(weight)
        if not norm < inf:
            # Only what changed unseen can have done this, such as a negative variance loaded into the state.
            observer.training.spoiled_by_update(weight, place)
            continue
        recorder.count_op(place.site, operands)
        for position, (before, block) in enumerate(zip(operands, blocks, strict=True)):
            if position != 1 and block.whole is not None:
                node = recorder.add(op, operands, before.shape, before.number_type, place.site)
                node.destroys, node.name = position, before.name
                if position:
                    node.internal = True
                else:
                    node.norm, node.seconds = norm, seconds / len(updates)
                block.replace(block.whole, node)
