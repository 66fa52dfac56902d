"""The hooks on what torch does without an op."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from nandebug.frameworks.faults import guarded
from nandebug.frameworks.modes import OURS, thread
from nandebug.frameworks.patching import callable_twin, calling
from nandebug.frameworks.torch import bridge, private, updates
from nandebug.frameworks.torch.catalog import op_for
from nandebug.frameworks.torch.dispatch import arrive, here, run_step
from nandebug.frameworks.torch.observer import TorchObserver
from nandebug.frameworks.torch.training import has_closure
from nandebug.graph.node import How
from nandebug.recording import workers
from nandebug.recording.frames import hidden, hide_our_frames, library_frames, point_of
from nandebug.recording.places import Place


def _caller() -> FrameType | None:
    """Autograd's own threads have no Python frame."""
    return sys._getframe(1).f_back


def _observers() -> list[TorchObserver]:
    hosts = () if thread.mode is OURS else workers.listeners()
    return [host.companions["torch"] for host in hosts if "torch" in host.companions]


def _tell(observers: list[TorchObserver], op: str, frame: FrameType | None, event: Callable[..., Any]) -> None:
    def at_place(observer: TorchObserver) -> None:
        if place := arrive(observer, op, frame):
            with torch.no_grad():
                event(observer, place)

    for observer in observers:
        run_step(observer, at_place)


Around = Callable[..., contextlib.AbstractContextManager[list[Any]]]


def _hook(original: Any, around: Around, like: Any = None) -> Callable[..., Any]:
    """`around(observers, frame, *args)` is entered for the call, and finds its result in the list that it yields."""

    @functools.wraps(like or original)
    @hidden
    def hook(*args: Any, **kwargs: Any) -> Any:
        observers, frame = _observers(), _caller()
        with around(observers, frame, *args, **kwargs) if observers else contextlib.nullcontext([]) as results:
            try:
                results.append(
                    point_of(frame).call(original, args, kwargs) if like and frame else original(*args, **kwargs)
                )
            except BaseException as error:
                hide_our_frames(error, 2 if like and frame else 1)
                raise
        return results[0]

    return hook


def _in_module(function: Any) -> Callable[..., Any]:
    original = callable_twin(function)

    @hidden
    def hook(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        entered = []
        try:
            for observer in _observers():
                modules = observer.sites.thread().modules
                entered.append((modules, len(modules)))
                guarded(observer.host, observer.sites.enter, module, sys._getframe())
            return original(module, *args, **kwargs)
        except BaseException as error:
            hide_our_frames(error, 1)
            raise
        finally:
            for modules, depth in entered:
                del modules[depth:]

    return hook


@contextlib.contextmanager
def _in_backward(observers: list[TorchObserver], frame: Any, /, *args: Any, **kwargs: Any) -> Iterator[list[Any]]:
    given = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
    losses = list(given) if isinstance(given, list | tuple) else [given]
    # Checkpointing calls it again from inside, and what it passes is no loss.
    outermost = observers if private.running_derivative() is None else []
    _tell(outermost, "backward", frame, lambda observer, place: observer.training.before_backward(losses, place))
    yield []
    _tell(outermost, "backward", frame, lambda observer, place: observer.training.after_backward(place))


_last_hooks: list[Any] = []


def remove_last_hooks() -> None:
    while _last_hooks:
        _last_hooks.pop().remove()


@hidden
def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    remove_last_hooks()
    if private.has_own_step_hooks(optimizer):
        # They run after this one, and may change the gradients.
        _last_hooks.append(optimizer.register_step_pre_hook(_at_step))
    else:
        _at_step(optimizer, args, kwargs)


@hidden
def _at_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    observers, frame = _observers(), next(library_frames(sys._getframe()))
    if not has_closure(args, kwargs):
        _tell(observers, "step", frame, lambda observer, place: observer.training.check_gradients(optimizer, place))
    for observer in observers:
        guarded(observer.host, observer.sites.begin_step, optimizer, frame)


@hidden
def after_step(optimizer: Any, *_: Any) -> None:
    observers = _observers()
    for observer in observers:
        observer.sites.thread().step = None
    _tell(observers, "step", _caller(), lambda observer, place: observer.training.after_step(optimizer, place))


def _leaving(how: How) -> Around:
    @contextlib.contextmanager
    def around(observers: list[TorchObserver], frame: Any, tensor: Any, /, *_: Any, **__: Any) -> Iterator[list[Any]]:
        def leave(observer: TorchObserver, place: Place) -> None:
            if ref := observer.look_at(tensor, place):
                observer.host.inputs.name_by_variable(tensor, ref.node)
                observer.tracing.left([ref], how, place)

        _tell(observers, how, frame, leave)
        mode = thread.mode
        try:
            thread.mode = OURS
            yield []
        finally:
            thread.mode = mode

    return around


@contextlib.contextmanager
def _to_numpy(observers: list[TorchObserver], frame: Any, tensor: Any, /, *_: Any, **__: Any) -> Iterator[list[Any]]:
    results: list[Any] = []
    yield results
    _tell(observers, "numpy", frame, lambda observer, place: bridge.to_numpy(observer, tensor, results[0], place))


@contextlib.contextmanager
def _from_data(_: Any, __: Any, /, *args: Any, **kwargs: Any) -> Iterator[list[Any]]:
    try:
        here.data = args[0] if args else kwargs.get("data")
        yield []
    finally:
        here.data = None


def _unwatched(function: Any, operator: Any) -> Callable[..., Any]:
    """Under any mode these compute their vectors too, and so round differently. They are run without, and told of."""
    original, op = callable_twin(function), op_for(operator)

    @functools.wraps(function)
    @hidden
    def hook(*args: Any, **kwargs: Any) -> Any:
        plain = args and type(args[0]) is torch.Tensor and not args[0].requires_grad and "out" not in kwargs
        observers, frame = _observers() if plain and not private.has_no_memory(args[0]) else [], _caller()
        steps = [run_step(observer, TorchObserver.before, op, args[:1], {}, frame) for observer in observers]
        try:
            with private.without_modes() if observers else contextlib.nullcontext():
                result = original(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error, 1)
            for observer, each in zip(observers, steps, strict=True):
                run_step(observer, TorchObserver.failed, each or [])
            raise
        for observer, each in zip(observers, steps, strict=True):
            run_step(observer, TorchObserver.after, each or [], result, 0.0, frame)
        return result

    return hook


def _updating(function: Any) -> Callable[..., Any]:
    original, count = callable_twin(function), 2 + updates.STATE_LISTS[function]

    @hidden
    def hook(*args: Any, **kwargs: Any) -> Any:
        observers, frame, planned = _observers(), sys._getframe(1), None
        op = "adamw" if kwargs.get("decoupled_weight_decay") else function.__name__

        def plan(observer: TorchObserver) -> Any:
            place = arrive(observer, op, frame)
            return place and (place, updates.plan(observer, args[:count], kwargs, place, frame))

        # Any other mode must still see each op.
        if len(observers) == 1 == private.mode_count() and len(args) >= count and not torch.is_grad_enabled():
            place, planned = run_step(observers[0], plan) or (None, None)
        start = perf_counter()
        try:
            with private.without_modes() if planned else contextlib.nullcontext():
                original(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error, 1)
            raise
        if planned:
            run_step(observers[0], updates.record, op, planned, place, perf_counter() - start)

    return hook


batch_listeners: ContextVar[Callable[[], None] | None] = ContextVar("batch_listeners", default=None)
_batches: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _next_batch(observers: list[TorchObserver], frame: Any, iterator: Any, /) -> Iterator[list[Any]]:
    if listener := batch_listeners.get():
        listener()
    results: list[Any] = []
    yield results
    number = _batches[iterator] = _batches.get(iterator, -1) + 1
    _tell(observers, "batch", frame, lambda observer, place: bridge.from_loader(observer, results[0], place, number))


@functools.cache
def type_hooks() -> list[tuple[type, dict[str, Any]]]:
    tensor: Any = torch.Tensor
    leaving: dict[str, How] = {
        "__repr__": "printed",
        "__format__": "printed",
        "tolist": "number",
        "__reduce_ex__": "saved",
    }
    methods = {name: _hook(getattr(tensor, name), _leaving(how)) for name, how in leaving.items()}
    return [
        (tensor, methods | {"numpy": _hook(tensor.numpy, _to_numpy)}),
        (private.LoaderIterator, {"__next__": _hook(vars(private.LoaderIterator)["__next__"], _next_batch)}),
    ]


@functools.cache
def function_hooks() -> list[tuple[Any, type]]:
    arounds: dict[Any, Around] = dict.fromkeys((torch.autograd.backward, torch.autograd.grad), _in_backward)
    arounds |= dict.fromkeys((torch.tensor, torch.as_tensor, torch.from_numpy), _from_data)
    made = {each: _hook(callable_twin(each), around, each) for each, around in arounds.items()}
    # Not as an attribute of `Module`, whose change would slow every subclass until the interpreter had learnt it anew.
    made[torch.nn.Module.__call__] = _in_module(torch.nn.Module.__call__)
    made |= {function: _updating(function) for function in updates.STATE_LISTS}
    for name in ("eigvalsh", "svdvals"):
        function = getattr(torch.linalg, name)
        made[function] = _unwatched(function, getattr(torch.ops.aten, f"linalg_{name}").default)
    return [(each, calling(each, hook)) for each, hook in made.items()]
