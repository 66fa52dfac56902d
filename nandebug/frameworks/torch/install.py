"""Adding torch to a recording, once the program has imported it."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nandebug.frameworks.numpy.observer import Observer
from nandebug.frameworks.patching import Patches, callable_twin, calling
from nandebug.frameworks.torch import hooks, private
from nandebug.frameworks.torch.dispatch import Watching
from nandebug.frameworks.torch.observer import TorchObserver
from nandebug.imports import AfterImport
from nandebug.recording import workers
from nandebug.recording.frames import point_of
from nandebug.recording.places import Place, place_of

EAGER = "torch.compile'd code ran eagerly to be watched, so its compiled kernels were not checked"

_lock = threading.RLock()
_patches = Patches()
_asked: list[Any] = []  # the compiler stance that the program wants
_attached: list["Companion"] = []


class Companion(TorchObserver):
    """The torch half of one recording."""

    def __init__(self, host: Observer) -> None:
        super().__init__(host)
        self._mode = Watching(self)

    def attach(self) -> None:
        with _lock:
            _attached.append(self)
            if len(_attached) == 1:
                _install()
        self._mode.push_here()

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """A new thread starts with no mode."""
        self.sites.thread()
        self._mode.pop_here()
        self._mode.push_here()
        try:
            yield
        finally:
            self._mode.pop_here()

    def settle(self, frame: FrameType | None, ended: bool) -> None:
        """Bring the ledger up to date."""
        place: Place | None = self.host.inputs.place
        if frame is not None:
            place = place_of(frame, point_of(frame)) or place
        with private.without_modes(), private.without_overrides(), torch.no_grad():
            self.host.inputs.frame = frame
            self.backlog.flush()
            if ended:
                self.training.close(place or self.sites.any_place)

    def detach(self) -> None:
        self._mode.pop_here()
        self.blocks.clear()
        self.sites.clear()
        with _lock:
            if self in _attached:
                _attached.remove(self)
            if not _attached:
                _patches.undo()


def _install() -> None:
    for cls, methods in hooks.type_hooks():
        _patches.set_methods(cls, methods)
    for function, subclass in hooks.function_hooks():
        _patches.set_type(function, subclass)
    _patches.on_undo(hooks.remove_last_hooks)
    _patches.on_undo(register_optimizer_step_pre_hook(hooks.before_step).remove)
    _patches.on_undo(register_optimizer_step_post_hook(hooks.after_step).remove)
    AfterImport(private.COMPILER_MODULE, _run_compiled_code_eagerly, _patches.on_undo)


def _run_compiled_code_eagerly(_: Any) -> None:
    """Called under a mode, a compiled function would run eagerly anyway, and then stay uncompiled for good."""
    setter = private.stance_setter()
    set_stance = callable_twin(setter)
    _patches.on_undo(lambda: _asked and set_stance(_asked.pop()))
    _asked[:] = [set_stance(private.eager_stance())]
    _patches.set_type(setter, _postponing(setter))
    _patches.set_type(private.stance_reader(), _noting(private.stance_reader()))


@functools.cache
def _noting(reader: Any) -> type:
    read = callable_twin(reader)

    def hook(compiler: Any) -> Any:
        for listener in workers.listeners() if compiler else ():
            listener.recorder.unchecked[EAGER] = False
        return read(compiler)

    return calling(reader, hook)


@functools.cache
def _postponing(setter: Any) -> type:
    """A stance that the program sets meanwhile takes effect when the recording ends."""

    def hook(stance: Any) -> Any:
        before, _asked[0] = _asked[0], stance
        return before

    return calling(setter, hook)
