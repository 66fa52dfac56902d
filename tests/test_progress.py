import io
import sys
import threading
import time

import pytest

from nandebug import progress as module
from nandebug.progress import progress


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.isatty = lambda: terminal

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in self.getvalue():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def stderr(monkeypatch):
    def replace(terminal=True, term="xterm", delay=0.01):
        monkeypatch.setattr(module, "DELAY_SECONDS", delay)
        monkeypatch.setenv("TERM", term)
        monkeypatch.setattr(sys, "stderr", Stream(terminal))
        return sys.stderr

    return replace


def test_slow_work_is_shown_as_text_and_cleared_even_when_it_fails(stderr):
    stream, threads = stderr(), threading.active_count()
    with pytest.raises(KeyboardInterrupt), progress("Checking"):
        stream.wait_for("s  Checking")
        with progress("Reading a\x1b[2J\nb"):
            stream.wait_for("s  Reading a?[2J?b")
            raise KeyboardInterrupt
    assert stream.getvalue().endswith("\r\x1b[K")
    assert "\n" not in stream.getvalue()
    assert threading.active_count() == threads


@pytest.mark.parametrize("options", [{"terminal": False}, {"term": "dumb"}, {"delay": 60}])
def test_nothing_is_shown_in_a_pipe_or_for_quick_work(stderr, options):
    stream = stderr(**options)
    with progress("Reading"):
        time.sleep(0.1)
    assert stream.getvalue() == ""
