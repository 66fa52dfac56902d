"""Run a callback once the program has imported a module, without importing it on the program's behalf."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `callback(module)` at once if `name` is imported, and otherwise when its import ends."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback: Callable[[ModuleType], None] | None = callback
        module = sys.modules.get(name)
        if module is not None:
            callback(module)
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        self._callback = None
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            # A loader may serve other modules too.
            if module.__name__ == self._name and (callback := self._callback) is not None:
                loader.exec_module = execute
                self.cancel()
                callback(module)

        loader.exec_module = exec_module
