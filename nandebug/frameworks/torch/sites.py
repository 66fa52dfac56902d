"""Where a torch op is blamed: its line, its module and its phase. A derivative is blamed on its forward line."""

import threading
import weakref
from collections import OrderedDict
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from nandebug.frameworks.torch import private
from nandebug.graph.node import Phase
from nandebug.recording.frames import Role, code_of, point_of
from nandebug.recording.places import Place, place_of
from nandebug.recording.recorder import Recorder

MAX_FORWARD_OPS = 200_000
MAX_ORDINAL = 2000
EAGER = "torch.compile'd code ran eagerly to be watched, so its compiled kernels were not checked"


class _Forward(NamedTuple):
    place: Place | None
    module: str | None
    aten: str
    within: str | None = None  # the derivative that ran it, when this is the graph of a second derivative


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[str] = []
        self.step: tuple[weakref.ref[Any], CodeType] | None = None  # the optimizer, and the code that runs its step
        self.context: object = None
        self.key: Any = None  # of the latest op
        self.ordinals: dict[object, int] = {}  # how often each op has run in this context
        self.numbered = -1  # the last of this thread's sequence numbers that has a site
        self.latest: _Forward | None = None


class Sites:
    def __init__(self, recorder: Recorder) -> None:
        self.thread = _Thread()
        self.thread.numbered = private.next_sequence_number() - 1  # those before the block have no site
        self.backward_call: Place | None = None
        self.roots: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._recorder = recorder
        self._paths: dict[int, tuple[weakref.ref[Any], str]] = {}  # of modules, parameters and buffers
        # By sequence number. Each thread counts from 0, so a number may have one for each.
        self._forward: OrderedDict[int, tuple[_Forward, ...]] = OrderedDict()
        self._variants: dict[tuple[Any, ...], Place] = {}

    @property
    def any_place(self) -> Place | None:
        return next(iter(self._variants.values()), None)

    def clear(self) -> None:
        for table in (self._paths, self._forward, self._variants):
            table.clear()

    def path_of(self, item: Any) -> str | None:
        known = self._paths.get(id(item))
        return known[1] if known is not None and known[0]() is item else None

    def enter(self, module: torch.nn.Module) -> None:
        modules, path = self.thread.modules, self.path_of(module)
        if path is None:
            path = self._learn(module, f"{modules[-1]}.{type(module).__name__}." if modules else "")
        modules.append(path)

    def _learn(self, root: torch.nn.Module, prefix: str) -> str:
        self.roots.add(root)
        tensors = [*root.named_parameters(), *root.named_buffers()]
        for name, item in (*root.named_modules(), *tensors, *((n, private.local_part(t)) for n, t in tensors)):
            path = (prefix + name).replace("_orig_mod", "").replace("..", ".").strip(".")
            self._paths[id(item)] = weakref.ref(item), path or type(item).__name__
        if len(self._paths) > 100_000:
            self._paths = {key: known for key, known in self._paths.items() if known[0]() is not None}
        return self._paths[id(root)][1]

    def begin_step(self, optimizer: Any, frame: FrameType) -> None:
        self.thread.step = weakref.ref(optimizer), frame.f_code
        self.thread.context = None

    def stepping(self, frame: FrameType | None) -> Any:
        """The optimizer whose step is running. One that raised never said that it had ended."""
        step = self.thread.step
        while step is not None and frame is not None:
            if frame.f_code is step[1]:
                return step[0]()
            frame = frame.f_back
        self.thread.step = None
        return None

    def place(self, op: str, frame: FrameType | None, differentiable: bool = False, aten: str = "") -> Place | None:
        thread = self.thread
        module = thread.modules[-1] if thread.modules else None
        derivative = private.running_derivative()
        phase: Phase = "forward"
        name = None
        if derivative is None or (frame is not None and _in_users_code(frame)):
            base = place_of(frame, point_of(frame)) if frame else None
            # Under checkpointing, the backward pass runs the forward one again.
            if derivative is not None and not torch.is_grad_enabled():
                phase, name = "backward", derivative.name()
                module = module or self._forward_of(derivative).module
        else:
            phase, name = "backward", derivative.name()
            base, module, _, within = self._forward_of(derivative)
            name = within or name
        if base is None:
            return None
        self._number(_Forward(base, module, aten, name), differentiable)
        # A closure's ops run with gradients on.
        if thread.step and derivative is None and not (module or torch.is_grad_enabled()) and self.stepping(frame):
            phase = "optimizer"
        # A library or a derivative may run one op many times for a pass of the user's line: once for each weight.
        context = base.point, module, derivative and private.sequence_number_of(derivative)
        if context != thread.context or (base.direct and phase == "forward"):
            thread.context, thread.ordinals = context, {}
        thread.key = base, op, module, phase, name
        return self._variant(frame)

    def again(self) -> Place:
        """For the next item of a foreach op."""
        return self._variant(None)

    def _variant(self, frame: FrameType | None) -> Place:
        thread = self.thread
        ordinal = thread.ordinals[thread.key] = min(thread.ordinals.get(thread.key, -1) + 1, MAX_ORDINAL)
        variant = self._variants.get((thread.key, ordinal))
        if variant is None:
            base, op, module, phase, name = thread.key
            variant = base.variant(
                ordinal=(op, ordinal), framework="torch", module=module, phase=phase, derivative=name
            )
            self._variants[thread.key, ordinal] = variant
            if _under_compile(frame):
                self._recorder.unchecked[EAGER] = False
        return variant

    def _forward_of(self, derivative: Any) -> _Forward:
        candidates = self._forward.get(private.sequence_number_of(derivative), ())
        if len(candidates) > 1:
            name = derivative.name().lower()
            candidates = (
                tuple(each for each in candidates if f"{each.aten.replace('_', '')}backward" in name) or candidates
            )
        return candidates[0] if candidates else _Forward(self.backward_call, None, "")

    def _number(self, current: _Forward, differentiable: bool) -> None:
        """Autograd numbers an op's derivative before the op runs, and more of them after an in-place op on a view."""
        thread, newest = self.thread, private.next_sequence_number() - 1
        if newest > thread.numbered:
            own = differentiable or not torch.is_grad_enabled()
            if thread.latest is not None:
                for number in range(max(thread.numbered + 1, newest - 8), newest + (not own)):
                    self._forward[number] = (*self._forward.get(number, ())[-3:], thread.latest)
            if own:
                self._forward[newest] = (*self._forward.get(newest, ())[-3:], current)
            thread.numbered = newest
            while len(self._forward) > MAX_FORWARD_OPS:
                self._forward.popitem(last=False)
        thread.latest = current


def _in_users_code(frame: FrameType | None) -> bool:
    """Called by the backward pass: a `Function`'s own `backward`, a hook, or a checkpointed function."""
    while frame is not None and not private.is_backward_engine(frame):
        if code_of(frame).role is Role.USER:
            return True
        frame = frame.f_back
    return False


def _under_compile(frame: FrameType | None) -> bool:
    while frame is not None and not private.is_compiled_call(frame):
        frame = frame.f_back
    return frame is not None
