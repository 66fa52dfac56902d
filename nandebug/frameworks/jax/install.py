"""Adding JAX to a recording, once the program has imported it."""

import contextlib
import functools
import threading
from functools import partial
from types import FrameType
from typing import Any

import jax

from nandebug.frameworks.jax import hooks, private
from nandebug.frameworks.jax.observer import JaxObserver
from nandebug.frameworks.patching import Patches, callable_twin, calling
from nandebug.graph.node import How

_LEAVING: dict[How, str] = {
    "number": "__float__ __int__ __complex__ item tolist",
    "printed": "__str__ __repr__ __format__",
    "saved": "__reduce__ tobytes",
}

_lock = threading.RLock()
_patches = Patches()
_attached: list["Companion"] = []


class Companion(JaxObserver):
    """The JAX half of one recording. Its hooks serve every thread, and no call waits to be traced."""

    def attach(self) -> None:
        with _lock:
            _attached.append(self)
            if len(_attached) == 1:
                _install()

    def in_this_thread(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def settle(self, frame: FrameType | None, ended: bool) -> None:
        """The ledger is always up to date, but the NumPy values that JAX makes for itself are not the program's."""
        for node in self.recorder.nodes:
            site = node.site
            if site and site.library and site.library.package == "jax" and site.framework == "numpy":
                node.internal = True

    def detach(self) -> None:
        self.arrays.clear()
        self.operands.clear()
        with _lock:
            if self in _attached:
                _attached.remove(self)
            if not _attached:
                _patches.undo()


@functools.cache
def _type_hooks() -> list[tuple[type, dict[str, Any]]]:
    ways_out = {name: hooks.telling(JaxObserver.left, how) for how, names in _LEAVING.items() for name in names.split()}
    ways_out |= {"__array__": hooks.telling(JaxObserver.to_numpy), "__dlpack__": hooks.telling(JaxObserver.handed_over)}
    planned: dict[type, dict[str, Any]] = {
        private.JitFunction: {"__call__": hooks.jitted},
        private.Array: ways_out,
        jax.stages.Traced: {"lower": hooks.staging},
        jax.stages.Lowered: {"compile": hooks.staging},
        jax.stages.Compiled: {"__call__": hooks.ahead_of_time},
    }
    return [(cls, {name: wrap(vars(cls)[name]) for name, wrap in wraps.items()}) for cls, wraps in planned.items()]


@functools.cache
def _attribute_hooks() -> list[tuple[Any, str, Any]]:
    planned: list[tuple[tuple[Any, str], Any]] = [
        (private.JIT_UNDER_TRANSFORM, hooks.transformed),
        (private.TRACING, hooks.tracing),
        (private.CLOSED_OVER, hooks.closing_over),
        (private.BATCHED_OP, hooks.batching),
        *((each, hooks.converting) for each in private.CONVERSIONS),
        *((each, partial(hooks.calling_back, for_value=True)) for each in private.CALLBACKS),
        *((each, partial(hooks.calling_back, for_value=False)) for each in private.DEBUG_CALLBACKS),
    ]
    return [(owner, name, wrap(getattr(owner, name))) for (owner, name), wrap in planned]


@functools.cache
def _device_put() -> type:
    return calling(jax.device_put, hooks.putting(callable_twin(jax.device_put)))


def _install() -> None:
    for cls, methods in _type_hooks():
        _patches.set_methods(cls, methods)
    for owner, name, hook in _attribute_hooks():
        _patches.on_undo(partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, hook)
    _patches.set_type(jax.device_put, _device_put())
    rules, primitive = private.TRANSPOSES, private.CUSTOM_VJP
    _patches.on_undo(partial(rules.__setitem__, primitive, rules[primitive]))
    rules[primitive] = hooks.custom_backward(rules[primitive])
