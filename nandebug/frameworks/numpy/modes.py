"""Whether the ops that the running thread calls now are recorded."""

import contextlib
import enum
import threading
from collections.abc import Iterator


class Mode(enum.Enum):
    FREE = enum.auto()
    NESTED = enum.auto()  # inside an op that is being recorded as a whole
    OURS = enum.auto()  # the recorder's own use of NumPy


FREE, NESTED, OURS = Mode


class _Thread(threading.local):
    mode = FREE


thread = _Thread()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For our own work with arrays while the hooks are in place."""
    mode = thread.mode
    try:
        thread.mode = OURS
        yield
    finally:
        thread.mode = mode
