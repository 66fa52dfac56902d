"""The results of training: the loss, the gradients that an optimizer is about to apply, and the weights."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from nandebug.frameworks.torch.blocks import Ref
from nandebug.frameworks.torch.steps import Step
from nandebug.graph import Node, Origin
from nandebug.graph.node import How
from nandebug.recording.frames import Point, user_frames
from nandebug.recording.places import Place
from nandebug.recording.variables import Variables

if TYPE_CHECKING:
    from nandebug.frameworks.torch.observer import TorchObserver

# Without one good step, this many skipped for something other than an overflow are a scaler that cannot recover.
_HOPELESS_STEPS = 3
_LEAVES = (torch.Tensor, torch.nn.Parameter)


class Training:
    def __init__(self, observer: "TorchObserver") -> None:
        self._observer = observer
        self._ledger = observer.host.ledger
        self.steps: Counter[Point] = Counter()  # by the line that calls the optimizer
        self._skipped: list[tuple[Node, Place]] = []  # since the scaler's last good step

    def _bad(self, tensors: Iterable[tuple[Any, str | None]], place: Place) -> Iterator[Ref]:
        observer = self._observer
        observer.backlog.flush()
        shortcut = observer.shortcut
        for tensor, name in tensors:
            block = shortcut.block_of(tensor) if shortcut else None
            if block is not None and block.state is not None and block.state.nans == 0 and not block.unseen:
                continue
            ref = observer.look_at(tensor, place) if isinstance(tensor, torch.Tensor) else None
            if ref is not None and ref.node.origins:
                ref.node.name = name or ref.node.name
                yield ref

    def _result(self, ref: Ref, how: How, place: Place) -> None:
        self._ledger.consume([ref.mark()])
        self._ledger.result(ref.node, how, place.site)

    def before_backward(self, losses: list[Any], place: Place) -> None:
        self._observer.sites.backward_call = place
        in_loss = self._observer.tracing.in_loss = set()
        for loss in losses:
            ref = self._observer.look_at(loss, place) if isinstance(loss, torch.Tensor) else None
            if ref is not None:
                self._observer.host.inputs.name_by_variable(loss, ref.node)
                in_loss.update(ref.node.origins)
                # A scaler's own product may overflow, which is what it is there to find out.
                for origin in ref.node.origins:
                    library = origin.node.site and origin.node.site.library
                    origin.expected |= bool(library and "grad_scaler" in library.file)
                self._result(ref, "loss", place)

    def after_backward(self, place: Place) -> None:
        """The gradients that are left are the user's."""
        self._observer.backlog.flush()
        gradients = self._observer.tracing.gradients
        for mark in gradients.values():
            if mark() is not None:
                mark.root.is_gradient = True
                self._ledger.made(mark, place.variant(direct=True), None)
        if gradients:
            self._name_gradients(place)
        gradients.clear()
        if optimizer := self._observer.sites.stepping(self._observer.host.inputs.frame):
            self.check_gradients(optimizer, place)  # of a closure

    def _name_gradients(self, place: Place) -> None:
        for root in list(self._observer.sites.roots):
            list(self._bad(self._gradients(root.parameters()), place))
        for frame in islice(user_frames(self._observer.host.inputs.frame), 1):
            with Variables(frame) as variables:
                named = [*frame.f_globals.items(), *variables.locals.items()]
            path_of = self._observer.sites.path_of
            leaves = {
                name: each for name, each in named if type(each) in _LEAVES and each.is_leaf and not path_of(each)
            }
            list(self._bad(((leaf.grad, f"{name}.grad") for name, leaf in leaves.items()), place))

    def _gradients(self, parameters: Iterable[torch.Tensor]) -> Iterator[tuple[Any, str | None]]:
        for parameter in parameters:
            name = self._observer.sites.path_of(parameter)
            if (gradient := parameter.grad) is not None:
                yield gradient, f"{name or 'parameter'}.grad" if name or self._is_new(gradient) else None

    def _is_new(self, tensor: Any) -> bool:
        return not self._observer.holders_among([tensor])

    def check_gradients(self, optimizer: torch.optim.Optimizer, place: Place) -> None:
        self._observer.recorder.ops += 1
        self.steps[place.point] += 1
        self._observer.recorder.update_site = place.site
        for ref in self._bad(self._gradients(weights_of(optimizer)), place):
            if ref.node.nans or ref.node.infs:
                # A fused optimizer is told by the scaler to skip the step. Any other is about to take it.
                if getattr(optimizer, "found_inf", None) is None:
                    _unexpect(ref.node.origins)
                self._result(ref, "gradients", place)

    def after_step(self, optimizer: torch.optim.Optimizer, place: Place) -> None:
        self._observer.backlog.flush()
        if not self._observer.blocks.any_labelled():
            return
        path_of = self._observer.sites.path_of
        parameters = weights_of(optimizer)
        state = [
            (value, f"{key} of {path_of(parameter) or 'a parameter'}")
            for parameter in parameters
            for key, value in optimizer.state.get(parameter, {}).items()
        ]
        self._check_written([*state, *((parameter, path_of(parameter)) for parameter in parameters)], place)

    def spoiled_by_update(self, weight: torch.Tensor, place: Place) -> None:
        if ref := self._observer.look_at(weight, place):
            self._observer.tracing.examine(ref, None)
            self._result(ref, "weights", place)

    def _check_written(self, tensors: list[tuple[Any, str | None]], place: Place) -> None:
        # Only what is known to be bad: a mask that a buffer has always held is not news.
        self._observer.backlog.flush()
        known = [(tensor, name) for tensor, name in tensors if self._has_labels(tensor)]
        for ref in self._bad(known, place):
            if (ref.node.nans or ref.node.infs) and (ref.node.spread or _any_computed(ref.node.origins)):
                self._ledger.consume([ref.mark()])
                self._ledger.result(ref.node, "weights", ref.node.site, when=ref.node.id)

    def _has_labels(self, tensor: Any) -> bool:
        return any(mark.root.shadows for mark in self._observer.holders_among([tensor]))

    def unscaled(self, steps: list[Step]) -> None:
        """The scaler has looked at these gradients, and will skip the step if one is not finite."""
        bad = [ref.node for step in steps for ref in step.reads if ref.node.nans or ref.node.infs]
        if not bad:
            self._skipped.clear()
            return
        place, inverse_scale = steps[0].place, steps[0].named["inv_scale"].tensor
        for origin in (each for node in bad for made in node.origins for each in (made, made.inf) if each):
            if not _is_forward_fault(origin):
                origin.expected, origin.dropped_by = True, ("GradScaler", place.site)
        self._skipped = [*self._skipped[-_HOPELESS_STEPS:], (bad[0], place)]
        # At 1 exactly, it may be only looking: `step` does that for a fused optimizer.
        if inverse_scale is not None and inverse_scale.item() > 1:
            self._never_recovers()

    def _never_recovers(self) -> None:
        node, place = self._skipped[-1]
        _unexpect(node.origins)
        self._ledger.result(node, "skipped", place.site)

    def close(self, place: Place | None) -> None:
        self._observer.backlog.flush()
        if len(self._skipped) >= _HOPELESS_STEPS and all(map(_not_from_scale, (node for node, _ in self._skipped))):
            self._never_recovers()
        if place is not None and self._observer.blocks.any_labelled():
            path_of = self._observer.sites.path_of
            for root in list(self._observer.sites.roots):
                self._check_written([(each, path_of(each)) for each in (*root.buffers(), *root.parameters())], place)


def has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Of a call of an optimizer's `step`."""
    return any(map(callable, (*args[1:], *kwargs.values())))


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _unexpect(origins: Iterable[Origin]) -> None:
    for origin in origins:
        origin.expected = False


def _any_computed(origins: Iterable[Origin]) -> bool:
    return any(origin.source == "computed" for origin in origins)


def _is_forward_fault(origin: Origin) -> bool:
    """Bad data, or a NaN or a pole in the forward pass. A scaler is there for overflows, and these are none."""
    first = origin.inf or origin
    if first.node.site is None or first.node.site.phase == "backward" or first.expected or first.source == "collective":
        return False
    return first.kind == "nan" or first.source == "input" or any("all_zero" in each.traits for each in first.evidence)


def _not_from_scale(node: Node) -> bool:
    """A smaller scale cures only an overflow in the backward pass."""
    firsts = [origin.inf or origin for origin in node.origins]
    return any(
        first.kind == "nan"
        or (first.node.site is not None and first.node.site.phase != "backward")
        or any("all_zero" in item.traits for item in first.evidence)
        for first in firsts
    )
