"""`debugprint`: a graph as an indented tree, one line a node."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, islice, product
from string import ascii_uppercase
from typing import IO, Literal

from nandebug.graph import Graph, Node, Site
from nandebug.graph.bulk import collector_paused
from nandebug.graph.graph import ancestry
from nandebug.render.excerpts import Excerpts
from nandebug.render.rules import Rule, parse_rules
from nandebug.render.terminal import has_colour, inert, location, paint, write
from nandebug.render.timing import Profile, profile_of

MAX_LEVELS = 30  # deeper than this, a line gives its level as a number and is indented no further
ID_STYLES = ("CHAR", "int", "id", "")
_COLOURS = {"SOME": "yellow", "ALL": "red"}


@collector_paused()
def debugprint(
    obj: Graph | Node | Iterable[Node],
    depth: int = -1,
    print_type: bool = False,
    file: IO[str] | Literal["str"] | None = None,
    ids: str = "CHAR",
    stop_on_name: bool = False,
    *,
    include_nan_info: bool = True,
    include_inf_info: bool = True,
    recursion_rules: str | Iterable[str] = "ALWAYS",
    print_test_value: bool = False,
    print_destroy_map: bool = False,
    print_view_map: bool = False,
    profile: bool = False,
) -> str | IO[str] | None:
    """Print a graph, a node or a list of nodes, with results at the top and their operands indented below.

    `file="str"` returns the text. docs/debugprint.md describes each option.
    """
    rule = parse_rules(recursion_rules)
    style = next((style for style in ID_STYLES if style.lower() == str(ids).lower()), None)
    if style is None:
        raise ValueError(f"unknown ids {ids!r}; the choices are {', '.join(map(repr, ID_STYLES))}")
    if isinstance(file, str) and file != "str":
        raise ValueError(f"file must be an open text file, None or 'str', not {file!r}")
    roots = roots_of(obj)
    stream = sys.stdout if file is None else None if isinstance(file, str) else file
    line = _Line(
        colour=stream is not None and has_colour(stream),
        ids=style,
        nans=bool(include_nan_info),
        infs=bool(include_inf_info),
        types=print_type,
        values=print_test_value,
        destroys=print_destroy_map,
        views=print_view_map,
        times=profile_of(roots) if profile else None,
    )
    lines = _walk(roots, line, rule, depth, stop_on_name)
    if stream is None:
        return "".join(lines)
    while chunk := "".join(islice(lines, 1000)):
        write(chunk, stream)
    return file


def roots_of(obj: Graph | Node | Iterable[Node]) -> list[Node]:
    if isinstance(obj, Graph):
        # A named value that led to no result is still one that the user may be looking for.
        outputs, nodes = obj.outputs, obj.nodes
        loose = [node for node in nodes if node.named_by_user or (node.name and node.origins)]
        read = {operand for node in nodes for operand in node.operands + node.inner} if loose else set()
        loose = [node for node in loose if node.named_by_user or node not in read]
        shown = set(ancestry(outputs)) if loose else set()
        return [*outputs, *(node for node in reversed(loose) if node not in shown)]
    roots = list(obj) if isinstance(obj, list | tuple | Iterator) else [obj]
    for root in roots:
        if not isinstance(root, Node):
            raise TypeError(
                f"debugprint takes a graph, a node or a list of nodes, not {type(root).__name__}: "
                'record with `nandebug.record()`, and pass the graph or graph["name"]'
            )
    return [root for root in roots if isinstance(root, Node)]


def _walk(roots: list[Node], line: "_Line", rule: Rule, depth: int, stop_on_name: bool) -> Iterator[str]:
    expanded: set[Node] = set()
    loops: list[Node] = []

    def trees(tops: Sequence[Node]) -> Iterator[str]:
        stack = [(top, 0, "", "") for top in reversed(tops)] if depth else []
        while stack:
            node, level, prefix, below = stack.pop()
            operands = node.operands
            has_more = bool(operands or node.inner)
            stopped = node in expanded or level + 1 == depth or (stop_on_name and node.name and level)
            opens = has_more and not stopped and rule(node)
            margin = f"⋮{level} " if level > MAX_LEVELS else ""
            yield f"{margin}{prefix}{line(node)}{' ···' if (has_more and not opens) else ''}\n"
            if opens:
                expanded.add(node)
                if node.inner:
                    loops.append(node)
                below = below[3:] if level >= MAX_LEVELS else below
                if operands:
                    stack.append((operands[-1], level + 1, below + "└─ ", below + "   "))
                for operand in operands[-2::-1]:
                    stack.append((operand, level + 1, below + "├─ ", below + "│  "))

    yield from trees(roots)
    bodies: set[tuple[Node, ...]] = set()  # each output of a loop has the same one
    for loop in loops:  # which grows as loops are found inside loops
        if loop.inner not in bodies:
            bodies.add(loop.inner)
            step = "" if loop.inner_step is None else f", at step {loop.inner_step:,} (counting from 0)"
            yield f"\nInner graph of {line.title(loop)}{step}:\n"
            yield from trees(loop.inner)


@dataclass
class _Line:
    colour: bool
    ids: str
    nans: bool
    infs: bool
    types: bool
    values: bool
    destroys: bool
    views: bool
    times: Profile | None

    def __post_init__(self) -> None:
        self._titles: dict[Node, str] = {}
        self._names = _letters() if self.ids == "CHAR" else count()
        self._where = cache(lambda site: "  " + paint(described(site), self.colour, dim=True))
        self._inert = cache(inert)
        self._labels = cache(self._painted_labels)
        self._clean = self._labels("NONE", "NONE")
        self._excerpt = Excerpts()

    def title(self, node: Node) -> str:
        """Of a node that has been printed."""
        return self._titles[node]

    def __call__(self, node: Node) -> str:
        seen = text = self._titles.get(node)
        if text is None:
            text = self._inert(node.op) if node.output is None else f"{self._inert(node.op)}.{node.output}"
            if self.ids:
                text = f"{text} [id {node.id if self.ids == 'id' else next(self._names)}]"
            self._titles[node] = text
        is_clean = node.nans == node.infs == 0 and node.number_type is not None
        text += self._clean if is_clean else self._labels(node.nan_label, node.inf_label)
        if self.types:
            text += f" <{node.dtype.name if node.dtype is not None else 'not numeric'} {node.shape}>"
        if node.name:
            text += f" '{self._inert(node.name)}'"
        if seen is not None:
            return text
        if self.destroys and node.destroys is not None:
            text += f" d={{{node.output or 0}: [{node.destroys}]}}"
        if self.views and node.view_of is not None:
            text += f" v={{{node.output or 0}: [{node.view_of}]}}"
        if self.values:
            text += f" <VALUE: shape {node.shape}, {self._excerpt(node)}>"
        if node.site:
            text += self._where(node.site)
        if node.cut:
            text += " (earlier ops not kept)"
        if self.times:
            everything = self.times.everything or 1
            alone, total = (f"{t:.2e}s {t / everything:.1%}" for t in (node.seconds, self.times.totals[node]))
            text += f"  --> {alone} {'at most ' * (node in self.times.bounds)}{total}"
        return text

    def _painted_labels(self, nans: str, infs: str) -> str:
        shown = [("NANS", nans)] * self.nans + [("INFS", infs)] * self.infs
        return "".join(
            " " + paint(f"<{kind}: {label}>", self.colour, fg=_COLOURS.get(label), dim=label == "NONE" or None)
            for kind, label in shown
        )


def _letters() -> Iterator[str]:
    """As Theano counts: A to Z, then BA."""
    yield from ascii_uppercase
    for more in count(1):
        yield from map("".join, product(ascii_uppercase[1:], *[ascii_uppercase] * more))


def described(site: Site) -> str:
    parts = [site.module, site.phase if site.phase != "forward" else None]
    details = ", ".join(inert(part) for part in parts if part)
    return f"{location(site)} ({details})" if details else location(site)
