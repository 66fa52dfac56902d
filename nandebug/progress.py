"""A line on the terminal that says what is being done, once that has taken a while."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

DELAY_SECONDS = 1.0
_FRAME_SECONDS = 0.1
_CLEAR = "\r\x1b[K"
# A line that wrapped could not be cleared, so the terminal is told to cut it off.
_UNWRAPPED = "\x1b[?7l{}\x1b[?7h"

_labels: list[str] = []


@contextmanager
def progress(label: str) -> Iterator[None]:
    """Show `label` and the time so far on standard error, if that is a terminal. Print nothing inside the block.

    Blocks nest: the time is the outermost one's, and the label the innermost one's.
    """
    stream, done = sys.stderr, threading.Event()
    painter = threading.Thread(target=_paint, args=(stream, done), daemon=True)
    _labels.append(label)
    try:
        if len(_labels) == 1 and _is_terminal(stream):
            with suppress(RuntimeError):  # no thread starts while the interpreter exits
                painter.start()
        yield
    finally:
        done.set()
        if painter.is_alive():
            painter.join()
        _labels.remove(label)


def _is_terminal(stream: IO[str]) -> bool:
    try:
        return stream.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # the program replaced or closed it
        return False


def _paint(stream: IO[str], done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(DELAY_SECONDS):
        return
    with suppress(OSError, ValueError):  # the terminal has gone
        for spinner in itertools.cycle("|/-\\"):
            label = "".join(c if c.isprintable() else "?" for c in _labels[-1])
            stream.write(_CLEAR + _UNWRAPPED.format(f"{spinner} {time.monotonic() - start:.0f} s  {label}"))
            stream.flush()
            if done.wait(_FRAME_SECONDS):
                break
        stream.write(_CLEAR)
        stream.flush()
