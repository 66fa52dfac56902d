"""What a framework other than NumPy adds to a recording, whose recorder, ledger and lock it shares."""

from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

from nandebug.recording.ledger import Values
from nandebug.recording.places import Place

# By the module that the program imports. Each has a class `Companion`, which is made from the `Observer`.
INSTALLERS = {"torch": "nandebug.frameworks.torch.install", "jax": "nandebug.frameworks.jax.install"}


class Companion(Values, Protocol):
    def attach(self) -> None:
        """Put the hooks in place, on the thread that began the recording."""

    def detach(self) -> None:
        """Safe to call after an `attach` that was interrupted."""

    def in_this_thread(self) -> AbstractContextManager[None]:
        """Around the work that the block gives to another thread."""

    def settle(self, frame: FrameType | None, ended: bool) -> None:
        """Bring the ledger up to date."""

    def name(self, value: Any, name: str, place: Place | None) -> bool:
        """Name the value's node, if the value is this framework's."""

    def copy_of(self, value: Any, after_step: bool) -> Any:
        """A NumPy copy of a guarded step's argument, or None.

        It is asked before the step and, if that met a NaN or an Inf, after it. What cannot change can wait till then.
        """
