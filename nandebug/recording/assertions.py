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
        self._asks_for_it |= place.direct and (op in ops.TESTS or op == "not_equal")

    def passed(self) -> list[Node]:
        """Mark what the assertion expected. Returns the computed NaNs that it merely found equal to one another."""
        origins = [origin for node in self._seen for origin in node.origins]
        written = any(origin.kind == "nan" and origin.source not in ("computed", "library") for origin in origins)
        sides = [node for node in self._seen if node.nans and node.id < self._first_id]
        if len(sides) > 1 and not (written or self._asks_for_it):
            return sides
        for origin in origins:
            origin.expected = True
            origin.dropped_by = "assert", self.site
        return []
