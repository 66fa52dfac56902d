"""A diagnosis for a person: the answer first, then the facts, then the advice."""

import math
import textwrap
import unicodedata
from collections.abc import Iterator

from nandebug.diagnose.verdict import Diagnosis, Finding
from nandebug.graph import Origin, Site
from nandebug.render import words
from nandebug.render.terminal import encodable, paint

FULL_FINDINGS = 2
BRIEF_ITEMS = 5
WIDTH = 100
_NARROWEST = 30
_BARS = "▁▂▃▄▅▆▇█"
_QUOTE = " " * 7


class Layout:
    """`columns` is a terminal's width. Without one only paragraphs are wrapped, so a headline is one line of a log."""

    def __init__(self, colour: bool, columns: int | None, encoding: str | None) -> None:
        self._encoding = encoding
        self._colour = colour
        self._columns = columns and max(columns, _NARROWEST)
        self._width = min(self._columns or WIDTH, WIDTH)
        self._shown: set[object] = set()

    def report(self, diagnosis: Diagnosis) -> Iterator[str]:
        if not diagnosis.findings:
            yield from self.verdict(diagnosis.verdict, words.without_findings(diagnosis))
        for number, finding in enumerate(diagnosis.findings[:FULL_FINDINGS]):
            yield from [""] * bool(number)
            yield from self._finding(finding)
        yield from self.listed("also", [words.brief(finding) for finding in diagnosis.findings[FULL_FINDINGS:]])
        yield from self.listed("harmless", list(words.harmless(diagnosis)))
        yield from self.listed("unchecked", words.unchecked(diagnosis))

    def verdict(self, verdict: str, text: str) -> list[str]:
        label = verdict.capitalize()
        return self._labelled(label, self.line(f"{label}: {text}"), "green" if verdict == "clean" else "yellow")

    def headline(self, text: str) -> list[str]:
        return [paint(line, self._colour, fg="red", bold=True) for line in self.line(text)]

    def listed(self, label: str, items: list[str]) -> Iterator[str]:
        if len(items) > BRIEF_ITEMS:
            items = [*items[: BRIEF_ITEMS - 1], f"{len(items) - BRIEF_ITEMS + 1} more, which the JSON report lists."]
        for item in items:
            yield from self._labelled(label, self.line(f"{label}: {item}"))

    def line(self, text: str, indent: str = "") -> list[str]:
        """One line, unless the terminal would break it in the middle of a word."""
        return _wrapped(text, indent, indent or "   ", self._columns) if self._columns else [indent + text]

    def row(self, cells: list[str]) -> list[str]:
        """A table's row, or where that is too wide for the terminal, its first cell with the rest below it."""
        if not self._columns or _columns("  ".join(cells)) <= self._columns:
            return ["  ".join(cells)]
        first, *rest = (cell.rstrip() for cell in cells)
        return [first, *self.line("  ".join(rest), "   ")]

    def _labelled(self, label: str, lines: list[str], fg: str | None = None) -> list[str]:
        return [paint(label, self._colour, fg=fg, bold=True) + lines[0].removeprefix(label), *lines[1:]]

    def _finding(self, finding: Finding) -> Iterator[str]:
        yield from self.headline(words.headline(finding))
        yield ""
        for step, origin in enumerate(finding.chain, start=1):
            yield from self._origin(step, origin)
        yield from _wrapped(f"{len(finding.chain) + 1}. {words.spread(finding)}", "", "   ", self._width)
        yield ""
        advice = _wrapped(f"help: {words.help_for(finding)}", "", "      ", self._width)
        yield from self._labelled("help", advice, "cyan")

    def _origin(self, step: int, origin: Origin) -> Iterator[str]:
        title = f"{step}. {words.made(origin)}"
        if origin.key in self._shown:
            yield from self.line(f"{title}, as above.")
            return
        self._shown.add(origin.key)
        yield from (paint(line, self._colour, bold=True) for line in self.line(title + words.setting(origin)))
        if origin.node.site:
            yield from self._source(origin.node.site)
        if library := words.inside(origin):
            place, source = library
            lines = self.line(place, _QUOTE)
            if source:
                lines.append(f"{_QUOTE}    {_clipped(source, self._columns - 11 if self._columns else WIDTH)}")
            yield from (paint(line, self._colour, dim=True) for line in lines)
        for fact in words.facts(origin):
            yield from _wrapped(fact, "   ", "   ", self._width)
        run_up = words.run_up(origin)
        if run_up and run_up.changed:
            low, span = min(run_up.logs), run_up.span
            bars = "".join(_BARS[round((log - low) / span * (len(_BARS) - 1))] for log in run_up.logs)
            bars = bars[:: -math.ceil(len(bars) / (self._width - 3))][::-1]
            yield from self.line(f"{run_up.title}: {bars}  {run_up.ends}", "   ")
        elif steady := words.steady(origin):
            yield from self.line(steady, "   ")

    def _source(self, site: Site) -> Iterator[str]:
        """Cut to fit, since under a line that wrapped the marks would point at the wrong text."""
        before, span, after = (encodable(part, self._encoding) for part in words.quoted(site))
        room = self._columns - len(_QUOTE) if self._columns else 2 * WIDTH
        if _columns(before + span + after) > room:
            room = min(room, WIDTH)
            lead = max(room - _columns(span) - 3 * bool(after), room // 4)
            before = _clipped(before[::-1], lead)[::-1]
            after = _clipped(after, max(room - _columns(before + span), 3))
            span = _clipped(span, room - _columns(before + after))
        if before or span or after:
            yield f"{_QUOTE}{before}{span}{after}"
        if span:
            yield _QUOTE + " " * _columns(before) + paint("^" * _columns(span), self._colour, fg="red", bold=True)


def _columns(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _clipped(text: str, room: int) -> str:
    if _columns(text) <= room:
        return text
    text = text[:room]
    while text and _columns(text) > room - 3:
        text = text[:-1]
    return f"{text}..."


def _wrapped(text: str, first: str, rest: str, width: int) -> list[str]:
    return textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
