"""What a passing assertion says about the NaNs and Infs that it looked at."""

from nandebug.graph import Node, ops
from nandebug.recording import syntax
from nandebug.recording.places import Place, writes_non_finite


class Assertion:
    """One run of an `assert` statement, or of a call such as `assert_allclose`."""

    def __init__(self, place: Place, first_id: int) -> None:
        self.site = place.site
        self._lines = syntax.lines_of(syntax.statements_around(place.site.file, place.site.line, place.site.start)[-1])
        self._first_id = first_id
        self._seen: dict[Node, None] = {}
        self._by_helper = False
        self._asks_for_it = writes_non_finite(syntax.text_of(place.site.file, *self._lines))

    def covers(self, file: str, line: int) -> bool:
        return file == self.site.file and self._lines[0] <= line <= self._lines[1]

    def includes(self, place: Place) -> bool:
        return self.covers(place.site.file, place.site.line)

    def saw(self, op: str, nodes: list[Node], place: Place) -> None:
        # A loop around one assertion never ends it, so only the latest values are held.
        if len(self._seen) > 1000:
            self.passed()
            self._seen.clear()
        self._seen.update(dict.fromkeys(nodes))
        # In `y != y`, both sides are NaN.
        self._asks_for_it |= place.direct and (op in ops.TESTS or (op == "not_equal" and len(nodes) > 1))
        self._by_helper |= not place.direct

    def passed(self) -> list[Node]:
        """Mark what the assertion expected. Returns the computed NaNs that it let through without asking for them."""
        origins = [origin for node in self._seen for origin in node.origins]
        written = any(origin.kind == "nan" and origin.source not in ("computed", "library") for origin in origins)
        sides = [node for node in self._seen if node.nans and node.id < self._first_id]
        # `assert_equal(y, expected)` passes with one NaN only if the other side is Python's own.
        if not (written or self._asks_for_it) and len(sides) > self._by_helper:
            return sides
        for origin in origins:
            origin.expected = True
            origin.dropped_by = "assert", self.site
        return []


def is_helper(place: Place) -> bool:
    """Such as `assert_allclose` or `pytest.approx`, and not any library that the statement happens to call."""
    library = place.site.library
    return library is not None and (library.entry.startswith("assert") or library.package in ("_pytest", "unittest"))
