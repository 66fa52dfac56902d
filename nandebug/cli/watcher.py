"""Watching a whole program, and reporting on it while it runs and when it ends."""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from nandebug.cli import output
from nandebug.cli.program import Program, exit_status, wait_for_threads
from nandebug.errors import UnsupportedPythonError
from nandebug.imports import AfterImport

if TYPE_CHECKING:
    from nandebug.frameworks.session import Session
    from nandebug.graph import Graph, Origin, Result
    from nandebug.report import Report

EARLY_REPORT_SECONDS = 2.0
# We hook these too, and must know if one is still being imported when it brings NumPy in.
_IMPORT_NUMPY = ("torch", "jax", "ml_dtypes")


class _Stopped(BaseException):
    """`--stop`. Not an `Exception`, so the program does not catch it by accident."""


def _terminate(*_: object) -> None:
    raise _Stopped


class Watcher:
    def __init__(self, own_code: str, *, keep_values: bool, stop: bool, strict: bool, infs: bool) -> None:
        self._own_code = own_code
        self._keep_values, self._stop, self._strict, self._infs = keep_values, stop, strict, infs
        self._stderr = sys.stderr
        self._session: Session | None = None
        self._unsupported: UnsupportedPythonError | None = None
        self._distributed = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        self._found = self._halting = self._ended = False
        self._reported_early: str | None = None
        self._printing = threading.Lock()

    def watch(self, program: Program) -> "tuple[Graph | None, int]":
        """The graph, which is None in a process that the program forked, and the program's exit status."""
        process = os.getpid()
        variables: dict[str, Any] = {}
        error = None
        # The program may set up its environment, such as the number of BLAS threads, before it imports NumPy.
        undo: list[Callable[[], None]] = []
        AfterImport("numpy", lambda _: self._start(), undo.append)
        for name in _IMPORT_NUMPY:
            AfterImport(name, lambda _: None, undo.append)
        if self._distributed:
            # When one rank ends, the launcher ends the others, which must still save their graphs.
            signal.signal(signal.SIGTERM, _terminate)
        try:
            program.execute(variables)
        except BaseException as raised:
            error = raised
        if self._distributed:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stopped = isinstance(error, _Stopped) or (self._halting and isinstance(error, KeyboardInterrupt))
        status = (0 if self._halting else 128 + signal.SIGTERM) if stopped else exit_status(error)
        if not stopped:
            with contextlib.suppress(KeyboardInterrupt):
                wait_for_threads()
        for step in undo:
            step()
        with self._printing:
            self._ended = True
        if os.getpid() != process:
            return None, status
        if self._unsupported:
            raise self._unsupported
        if self._session is None:
            from nandebug.graph import Graph

            return Graph(), status
        if stopped:
            self._session.forget_unread()
        kept = [value for name, value in variables.items() if not name.startswith("__")]
        return self._session.stop(None, None if stopped else error, kept), status

    def _start(self) -> None:
        from nandebug.frameworks.session import Session
        from nandebug.recording.frames import claim_for_user

        claim_for_user(self._own_code)
        self._session = Session(keep_values=self._keep_values, scope="program", strict=self._strict)
        self._session.listen(self._hear)
        try:
            self._session.start()
        except UnsupportedPythonError as error:
            self._unsupported = error
            raise _Stopped from error

    def _hear(self, event: "Origin | Result") -> None:
        from nandebug.diagnose.verdict import breaks_strict, spoils
        from nandebug.graph import Origin

        if self._session is None or self._halting:
            return
        if isinstance(event, Origin):
            found = self._strict and breaks_strict(event)
        else:
            found = any(spoils(origin, event, self._infs) for origin in event.node.origins)
        # A rank that stopped at its loss would leave the others waiting for its gradients.
        waits = self._distributed and (isinstance(event, Origin) or event.how == "loss")
        if found and self._stop and not waits:
            self._halting = True
            self._session.after_this_op(self._halt)
        elif found and not (self._stop or self._found):
            self._found = True
            # Not a `threading.Thread`, which the program could see or wait for.
            _thread.start_new_thread(self._report_early, (self._session,))

    def _halt(self) -> None:
        if threading.current_thread() is threading.main_thread():
            raise _Stopped
        _thread.interrupt_main()

    def _report_early(self, session: "Session") -> None:
        time.sleep(EARLY_REPORT_SECONDS)
        with self._printing:
            if not self._ended and (report := self._check(session.certain_so_far())).verdict == "spoiled":
                self._reported_early = str(report)
                output.show(report, self._stderr, "\nnandebug, while the program goes on: ")

    def _check(self, graph: "Graph") -> "Report":
        from nandebug.diagnose.verdict import diagnose
        from nandebug.report import Report

        return Report(diagnose(graph, strict=self._strict, infs=self._infs))

    def report(self, graph: "Graph", failed: bool) -> "Report":
        report = self._check(graph)
        if self._stderr.closed:
            self._stderr = open(2, "w", closefd=False)  # noqa: SIM115
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        if str(report) == self._reported_early:
            click.echo("nandebug: spoiled, as reported above.", self._stderr)
        else:
            rank = "" if graph.rank is None else f", rank {graph.rank}"
            output.show(report, self._stderr, "\n" * (report.verdict == "spoiled") + f"nandebug{rank}: ")
        if failed and report.verdict == "clean":
            click.echo("The program did not succeed, but no NaN or Inf was found behind that.", self._stderr)
        return report
