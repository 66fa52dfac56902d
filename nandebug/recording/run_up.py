"""The run-up of compiled code, where only the arguments of each pass were seen."""

from collections.abc import Sequence

from nandebug.graph import Evidence


def widest_run_up(names: Sequence[str | None], passes: Sequence[Sequence[float | None]]) -> Evidence | None:
    """The argument whose size changed most. Each pass gives the root mean square of each argument."""
    best, widest = None, 1.0
    for name, sizes in zip(names, zip(*passes, strict=True), strict=False):
        known = [size for size in sizes if size]
        if name and len(known) > 2 and max(known) / min(known) > widest:
            best, widest = Evidence(name, 0, frozenset(), run_up=list(sizes)), max(known) / min(known)
    return best
