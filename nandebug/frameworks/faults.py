"""A fault of ours must not become the program's, whichever framework's hook it happens in."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nandebug.frameworks.numpy.observer import Observer


def guarded(observer: "Observer", step: Callable[..., Any], *args: Any) -> Any:
    """Run `step` under the recording's lock. If it raises, the recording is marked as unchecked."""
    with observer.lock:
        if observer.closed:
            return None
        try:
            return step(*args)
        except Exception as error:
            observer.fault(error)
            return None
        finally:
            # A frame that is held keeps its variables alive after it has returned.
            observer.inputs.frame = None
            if observer.after_op is not None:
                after_op, observer.after_op = observer.after_op, None
                after_op()
