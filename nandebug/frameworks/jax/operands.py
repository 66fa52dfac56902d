"""The node and the labels of whatever a call is given: JAX's arrays, NumPy's, and Python's numbers."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from nandebug.frameworks.jax import private
from nandebug.frameworks.jax.arrays import Arrays, Held, norms_of, number_type, to_host
from nandebug.frameworks.jax.replay import Value
from nandebug.frameworks.jax.sites import Scope
from nandebug.frameworks.numpy.inputs import Holder
from nandebug.frameworks.numpy.observer import Observer
from nandebug.frameworks.numpy.values import ARRAY, SCALAR, SORTS
from nandebug.graph import Node, Site
from nandebug.graph.node import Source
from nandebug.recording import tracer
from nandebug.recording.blame import Taint
from nandebug.recording.builder import Builder
from nandebug.recording.flow import Elements, elementwise
from nandebug.recording.places import writes_non_finite
from nandebug.recording.recorder import allowing
from nandebug.recording.scan import LAZY_SIZE, kinds_of, scan

_MAX_CONSTANTS = 1000


def is_array(value: Any) -> bool:
    return type(value) is private.Array


class Operands:
    def __init__(self, host: Observer, arrays: Arrays, builder: Builder) -> None:
        self._host, self._arrays, self._builder = host, arrays, builder
        self._recorder = host.recorder
        self._constants: dict[object, Elements] = {}

    def clear(self) -> None:
        self._constants.clear()

    def holders(self, leaves: Iterable[Any], site: Site, spares: dict[int, Any]) -> list[Any]:
        """Of those that are numbers. A large array that is new to us is scanned only if something goes wrong."""
        holders: list[Any] = []
        for leaf in leaves:
            if is_array(leaf):
                holders.append(
                    self._arrays.find(leaf) or self.meet(leaf, site, lazily=True, spare=spares.get(id(leaf)))
                )
            elif SORTS[type(leaf)] in (ARRAY, SCALAR) or type(leaf) in (int, float, complex):
                holders.append(self._host.inputs.holder(leaf, lazily=True))
            elif isinstance(leaf, int | float | complex):
                holders.append(self._host.inputs.holder(np.asarray(leaf).item()))
        return holders

    def taints(self, values: Iterable[Any]) -> list[Taint | None]:
        """Of those that are known to have any."""
        host, taints = self._host, []
        for value in values:
            if held := self._arrays.find(value):
                taints.append(held.taint)
            elif (known := self._known_to_numpy(value)) and known.node.origins:
                taints.append(host.inputs.examine(known, value).taint)
        return taints

    def _known_to_numpy(self, value: Any) -> Holder | None:
        known = self._host.memory.scalars.get(id(value)) or self._host.memory.find(value)
        return known if hasattr(known, "node") else None

    def meet(self, array: Any, site: Site, *, lazily: bool = False, spare: Any = None) -> Held:
        """An array from before the recording, or from code that we cannot see. `spare`: its copy, if it is donated."""
        node = self._recorder.add("input", (), array.shape, number_type(array), site)
        node.nans = node.infs = None
        held, readable = self._arrays.hold(array, node), array if spare is None else spare
        skips = lazily and node.size > LAZY_SIZE and not self._recorder.keeps_values
        if not (skips or (spare is None and array.is_deleted())):
            self.scan_input(held, readable)
        return held

    def scan_input(self, held: Held, readable: Any) -> None:
        node, host = held.node, self._host
        (norm,) = norms_of([readable])
        node.nans = node.infs = 0
        self.keep(node, readable, norm)
        if norm is None or self._recorder.keeps_values:
            node.name = node.name or next((name for name, each in host.inputs.variables() if each is held()), None)
        if norm is None:
            site, source = host.inputs.unseen.place_value(held()) or (node.site, "input")
            node.site = site and replace(site, framework="jax")
            elements = Elements(to_host(readable), node.shape)
            tracer.trace_unexplained(self._recorder, node, elements, None, None, (), source)
            held.taint = elements.taint

    def keep(self, node: Node, array: Any, norm: float | None) -> None:
        if norm is not None and norm >= 0:
            node.norm = norm
        if self._recorder.keeps_values and node.number_type and self._recorder.affords(node, array.nbytes):
            node.kept = np.array(array)[()]

    def value(self, given: Any, aval: Any, scope: Scope, spare: Any = None) -> Value:
        """An argument or a constant of a jaxpr, in the type that the jaxpr takes it in."""
        host, site = self._host, scope.site("input")
        if is_array(given):
            raw = given if spare is None else spare
            held = self._arrays.find(given) or self.meet(given, site, spare=spare)
            if held.node.nans is None:
                self.scan_input(held, raw)
            return Value(raw, Elements(to_host(raw), held.node.shape, held.taint, held.node))
        if not isinstance(given, np.ndarray | np.generic | int | float | complex) or number_type(aval) is None:
            raw = given if spare is None else spare
            return Value(raw, self._builder.input(to_host(raw), site))
        origins = known.node.origins if (known := self._known_to_numpy(given)) else ()
        computed = any(origin.source not in ("constant", "library") for origin in origins)
        if np.ndim(given) or computed or isinstance(given, np.generic):
            elements = host.inputs.examine(host.inputs.holder(given), given)
        else:
            elements = self._constant(given, scope)
        with np.errstate(all="ignore"):
            raw = np.array(given, aval.dtype)
        if (kinds_of(raw) != kinds_of(elements.values)).any():
            # JAX narrows float64 on the way in.
            follow = partial(elementwise, [elements], raw.ndim)
            return Value(raw, self._builder.op("astype", [elements], raw, scope.site("astype"), follow))
        return Value(raw, Elements(raw, raw.shape, elements.taint, elements.node))

    def _constant(self, number: Any, scope: Scope) -> Elements:
        """Made once for each place, so that every pass of a loop has the same origin."""
        array = np.asarray(number)
        if scan(array) is not None:
            return Elements(array, (), node=self._host.inputs.constant(array[()]).node)
        site = scope.site("constant")
        key = site, str(array), allowing.get()
        if key not in self._constants:
            if len(self._constants) > _MAX_CONSTANTS:
                self.clear()
            # A library's Inf is a mask or a bound, as deliberate as the user's own.
            source: Source = "constant"
            if np.isnan(array) and not writes_non_finite(site.source):
                source = "library" if site.library else "input"
            self._constants[key] = self._builder.input(np.array(array), site, source=source)
        return self._constants[key]
