"""Every use of JAX's private interfaces. The tests of JAX fail if one of them changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import jax
from jax._src import (
    api,
    array,
    callback,
    config,
    core,
    debugging,
    dtypes,
    pjit,
    source_info_util,
    traceback_util,
)
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.state.types import AbstractRef
from jax.extend.core import ClosedJaxpr

from nandebug.recording.frames import HIDDEN_FILE

Frame = tuple[CodeType, int]  # and the offset of its running instruction

JitFunction: type = type(jax.jit(abs))
Array: Any = array.ArrayImpl
is_evaluating = core.trace_state_clean
current_source = source_info_util.current

# Each is an owner and an attribute, which JAX looks up every time that it calls it.
JIT_UNDER_TRANSFORM = pjit.jit_p, "impl"
CALLBACKS = [(callback, "pure_callback_impl"), (callback, "io_callback_impl")]
DEBUG_CALLBACKS = [(debugging.debug_callback_p, "impl"), (debugging.debug_print_p, "impl")]
TRACING = pjit, "_trace_for_jit"
CONVERSIONS = [(dtypes, "canonicalize_value"), (api, "canonicalize_value")]  # of NumPy's and Python's numbers
CLOSED_OVER = partial_eval.DynamicJaxprTrace, "_new_const"
BATCHED_OP = batching.BatchTrace, "process_primitive"
# The transpose of this primitive calls the backward function of a `custom_vjp`.
TRANSPOSES: dict[Any, Any] = ad.primitive_transposes
CUSTOM_VJP = ad.custom_lin_p
JACOBIAN = "jacfun"  # the name of the function that computes one
DEBUG_EFFECTS = frozenset([debugging.debug_effect, debugging.ordered_debug_effect])

# So that JAX's own messages and tracebacks never take a hook for the user's code.
source_info_util.register_exclusion(HIDDEN_FILE)
traceback_util.register_exclusion(HIDDEN_FILE)


def runs_compiled(function: Any) -> bool:
    """The nameless functions that `JIT_UNDER_TRANSFORM` makes are seen there."""
    return hasattr(function, "_jit_info") and not config.disable_jit.value


def donated(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    info = function._jit_info
    given = [args[number] for number in info.donate_argnums if -len(args) <= number < len(args)]
    return given + [kwargs[name] for name in info.donate_argnames if name in kwargs]


def traced(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ClosedJaxpr, list[Any]]:
    """The jaxpr of a call that has just run, from JAX's cache, and its flat arguments."""
    params, flat = pjit._infer_params(function._fun, function._jit_info, args, kwargs)
    return params.params["jaxpr"], flat


def frames_of(source: Any) -> Iterator[Frame]:
    """From the innermost outwards, as far as the function that was being traced."""
    codes, offsets = source.traceback.raw_frames() if source.traceback else ((), ())
    return zip(codes, offsets, strict=True)


def names_of(source: Any) -> tuple[list[str], list[str]]:
    """The transformations that an equation was made under, and its named scopes."""
    stack = source.name_stack.stack
    transforms = [each.name for each in stack if isinstance(each, source_info_util.Transform)]
    return transforms, [each.name for each in stack if isinstance(each, source_info_util.Scope)]


@contextmanager
def on_own_lines() -> Iterator[None]:
    """Equations made here get the lines that make them, and not that of the forward op."""
    context = source_info_util._source_info_context
    before = context.context
    try:
        context.context = source_info_util.SourceInfo(None, before.name_stack)
        yield
    finally:
        context.context = before


def batch_axis(value: Any) -> tuple[tuple[int, ...], int] | None:
    """The shape of a mapped value with its batch axis, and that axis."""
    if isinstance(value, batching.BatchTracer) and isinstance(value.batch_dim, int):
        return tuple(value.val.shape), value.batch_dim
    return None


def is_reference(aval: Any) -> bool:
    return isinstance(aval, AbstractRef)
