"""`pytest --nandebug`: fail a test whose results hold a NaN or Inf, and explain the ones that fail by themselves.

pytest loads this module in every run, so it imports nothing else of ours, and no NumPy, until it is switched on.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from nandebug.frameworks.session import Session
    from nandebug.report import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nandebug")
    check = "fail tests in which a NaN or Inf reaches a result, and say which op made it"
    strict = "like --nandebug, and count every NaN that an op makes, even a handled one"
    save = "like --nandebug, and save the graph of each failed test in DIR"
    group.addoption("--nandebug", action="store_true", help=check)
    group.addoption("--nandebug-strict", action="store_true", help=strict)
    group.addoption("--nandebug-save", metavar="DIR", help=save)
    parser.addini("nandebug", check, type="bool", default=False)
    parser.addini("nandebug_strict", strict, type="bool", default=False)
    parser.addini("nandebug_save", save, default="")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "allow_nan: nandebug does not check this test, whose NaN and Inf are deliberate")
    strict = config.getoption("nandebug_strict") or config.getini("nandebug_strict")
    folder = None
    if option := config.getoption("nandebug_save"):
        folder = config.invocation_params.dir / option
    elif setting := config.getini("nandebug_save"):
        folder = config.rootpath / setting
    if folder and folder.exists() and not folder.is_dir():
        raise pytest.UsageError(f"--nandebug-save needs a folder, and {folder} is a file")
    if strict or folder or config.getoption("nandebug") or config.getini("nandebug"):
        config.pluginmanager.register(Checker(bool(strict), folder), "nandebug-checker")


class Checker:
    def __init__(self, strict: bool, folder: Path | None) -> None:
        self._strict = strict
        self._folder = folder
        self._session: Session | None = None
        self._checked: tuple[Session, Report] | None = None
        self._failure: BaseException | None = None
        self._verdicts: Counter[str] = Counter()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        """Fixtures are recorded too, so that a NaN which one hands to the test has its origin."""
        from nandebug.frameworks.session import Session
        from nandebug.recording.frames import claim_for_user

        self._checked = self._failure = None
        if item.get_closest_marker("allow_nan") is None:
            claim_for_user(str(item.path))
            self._session = Session(keep_values=self._folder is not None, scope="test", strict=self._strict)
            self._session.start()
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if self._session is not None:
            self._session.forget_results()
        try:
            yield
        except BaseException as error:
            self._stop(item, error)
            raise
        self._stop(item, _unittest_failure(item))
        # A doctest that passed has spelled out each NaN that it printed.
        if self._checked and self._checked[1].verdict == "spoiled" and not isinstance(item, pytest.DoctestItem):
            self._failure = pytest.fail.Exception(str(self._checked[1]), pytrace=False)
            raise self._failure

    def _stop(self, item: pytest.Item, error: BaseException | None) -> None:
        from nandebug.api import check

        session, self._session = self._session, None
        if session is not None:
            graph = session.stop(None, error)
            if item.get_closest_marker("allow_nan") is None:
                self._checked = session, check(graph, strict=self._strict)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.when != "call" and (call.excinfo is not None or call.when == "teardown"):
            self._stop(item, call.excinfo and call.excinfo.value)
        outcome = yield
        checked, self._checked = self._checked, None
        if checked is None or (call.when != "call" and not outcome.failed):
            return outcome
        session, report = checked
        # An attribute of the report reaches pytest-xdist's controller.
        excused = report.verdict == "spoiled" and not outcome.failed
        outcome.nandebug = None if excused or outcome.skipped else report.verdict  # type: ignore[attr-defined]
        if outcome.failed:
            ours = call.excinfo is not None and call.excinfo.value is self._failure
            parts = [str(report)] if report.verdict == "spoiled" and not ours else []
            parts += [self._save(session, item.nodeid)] if self._folder and session.graph.nodes else []
            if parts:
                _add_section(outcome, "\n".join(parts))
        return outcome

    def _save(self, session: "Session", test: str) -> str:
        assert self._folder is not None
        # Test ids that differ only in punctuation or case must not share a file.
        digest = hashlib.sha256(test.encode(errors="replace")).hexdigest()[:8]
        path = self._folder / f"{re.sub(r'[^A-Za-z0-9_]+', '-', test)[-120:].strip('-')}-{digest}.nangraph"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            session.graph.save(path)
        except OSError as error:
            return f"The graph could not be saved to {path}: {error.strerror}."
        return f"The graph is saved in {path}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if verdict := getattr(report, "nandebug", None):
            self._verdicts[verdict] += 1

    def pytest_sessionfinish(self) -> None:
        """After Ctrl-C in a fixture, nothing else ends the recording."""
        if self._session is not None:
            self._session.stop(None, None)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = [
            f"{self._verdicts[verdict]} {verdict}"
            for verdict in ("spoiled", "clean", "unchecked")
            if self._verdicts[verdict]
        ]
        why = " (no array op ran, or some ran in another process)" * bool(self._verdicts["unchecked"])
        terminalreporter.write_line(f"nandebug: {', '.join(counts) or 'no test was checked'}{why}")


def _unittest_failure(item: pytest.Item) -> BaseException | None:
    """A `TestCase` catches its own exceptions, and pytest sets them aside for the report."""
    caught = getattr(item, "_excinfo", None)
    return caught[0].value if caught else None


def _add_section(outcome: pytest.TestReport, text: str) -> None:
    if hasattr(outcome.longrepr, "addsection"):
        outcome.longrepr.addsection("nandebug", text)  # type: ignore[union-attr]
    else:
        outcome.sections.append(("nandebug", text))
