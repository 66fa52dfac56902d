"""Running the user's program as `python` would."""

import builtins
import importlib.util
import os
import runpy
import sys
import threading
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from nandebug.cli.shadowing import OurModules


@dataclass
class Program:
    target: str
    is_module: bool
    arguments: list[str]
    ours: OurModules = field(default_factory=OurModules)

    def prepare(self) -> str:
        """Set `sys.argv` and `sys.path`. Returns the file or folder that is the user's own code."""
        path = Path(self.target).absolute()
        if not self.is_module:
            (path / "__main__.py" if path.is_dir() else path).stat()
        if not sys.flags.safe_path:
            sys.path[0] = str(Path.cwd() if self.is_module else path if path.is_dir() else path.resolve().parent)
            self.ours.give_way_to(sys.path[0])
        sys.argv = [self.target, *self.arguments]
        if not self.is_module:
            return str(path)
        # Finding `a.b` would import `a`, which is the program's to do.
        top = self.target.partition(".")[0]
        spec = importlib.util.find_spec(top) if top else None
        if spec is None:
            raise click.UsageError(f"no module named {self.target!r}")
        folders = spec.submodule_search_locations
        return f"{next(iter(folders))}{os.sep}" if folders else spec.origin or top

    def execute(self, variables: dict[str, Any]) -> None:
        """Leaves the program's globals in `variables`."""
        path = Path(self.target).absolute()
        if self.is_module:
            variables.update(runpy.run_module(self.target, run_name="__main__", alter_sys=True))
        elif path.is_dir() or path.suffix in (".pyz", ".zip", ".pyc"):
            variables.update(runpy.run_path(self.target, run_name="__main__"))
        else:
            # Unlike `runpy`'s, this module stays `__main__` for the program's threads and exit handlers.
            main = sys.modules["__main__"] = ModuleType("__main__")
            loader = SourceFileLoader("__main__", str(path))
            vars(main).update(__file__=str(path), __loader__=loader, __builtins__=builtins, __cached__=None)
            vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {})
            try:
                exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))
            finally:
                variables.update(vars(main))


def exit_status(error: BaseException | None) -> int:
    """Report the program's end as the interpreter would."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals.get("__name__", "").startswith(("nandebug.cli", "runpy")):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def wait_for_threads() -> None:
    """As the interpreter does at exit. Joining them ourselves would hang on an idle executor."""
    threading._shutdown()  # type: ignore[attr-defined]
