"""A diagnosis for a person: the answer first, then the facts, then the advice."""

import math
import textwrap
import unicodedata
from collections.abc import Iterator

from nandebug.diagnose import numbers
from nandebug.diagnose.cause import word
from nandebug.diagnose.causes import explain
from nandebug.diagnose.fixes import in_words_of
from nandebug.diagnose.training import derivative_of
from nandebug.diagnose.verdict import Diagnosis, Finding
from nandebug.graph import Node, Origin, Result, Site
from nandebug.render.terminal import inert, location, paint, short_path

FULL_FINDINGS = 2
BRIEF_ITEMS = 5
WIDTH = 100
_BARS = "▁▂▃▄▅▆▇█"
_LEFT_AS = {
    "printed": "printed",
    "saved": "saved",
    "number": "turned into a Python number",
    "raised": "in the call that raised",
    "compared": "let through by the assertion",
    "unread": "computed",
    "named": "computed",
    "loss": "passed to backward",
    "gradients": "about to be applied by the optimizer",
    "weights": "written",
    "skipped": "skipped, as every step now is, by the gradient scaler",
}


def help_for(finding: Finding) -> str:
    """Mend the Inf, unless it was meant, or the NaN has a better cure."""
    first, last = finding.chain[0], finding.chain[-1]
    cause, outcome = explain(first), explain(last)
    meant = first.source == "constant" or first.allowed or outcome.slug == "fully_masked_row"
    meant = meant or "unselected_branch" in (outcome.slug, outcome.root)
    site = (last if meant else first).node.site
    return in_words_of(site.framework if site else "numpy", (outcome if meant else cause).help)


def headline(finding: Finding) -> str:
    last, result = finding.chain[-1], finding.result
    summaries = list(dict.fromkeys(explain(origin).summary for origin in reversed(finding.chain)))
    if finding.nan and finding.inf and finding.inf.source == "constant":
        del summaries[1:]
    what = word(last)
    if result is None:
        subject = f"{what} at {location(last.node.site)}"
    elif not (result.node.nans or result.node.infs):
        subject = f"{_value(result)} rests on {'a' if what == 'NaN' else 'an'} {what.lstrip('-')}"
    else:
        subject = f"{'NaN' if last.kind == 'nan' else 'Inf'} in {_value(result)}"
    return inert(f"{subject[0].upper()}{subject[1:]}: {', after '.join(summaries)}")


def _value(result: Result) -> str:
    verb = f" {result.how}" if result.how in ("printed", "saved") else ""
    return f"`{result.node.name}`" if result.node.name else f"the value{verb} at {location(result.site)}"


def render(diagnosis: Diagnosis, colour: bool = False) -> str:
    return "\n".join(_Text(colour).report(diagnosis))


class _Text:
    def __init__(self, colour: bool) -> None:
        self._colour = colour
        self._shown: set[object] = set()

    def report(self, diagnosis: Diagnosis) -> Iterator[str]:
        if diagnosis.verdict == "clean":
            ops = f"{diagnosis.ops:,} op{'s' * (diagnosis.ops != 1)}"
            yield (
                paint("Clean", self._colour, fg="green", bold=True)
                + f": no NaN or Inf reached a result ({ops} checked)."
            )
        elif diagnosis.verdict == "unchecked":
            what = "part of the work could not be seen; the rest is clean" if diagnosis.ops else "nothing was recorded"
            yield paint("Unchecked", self._colour, fg="yellow", bold=True) + f": {what}."
        for number, finding in enumerate(diagnosis.findings[:FULL_FINDINGS]):
            yield from [""] * bool(number)
            yield from self._finding(finding)
        others = [self._brief_finding(finding) for finding in diagnosis.findings[FULL_FINDINGS:]]
        yield from self._listed("also", others)
        yield from self._listed("harmless", list(dict.fromkeys(map(_harmless, diagnosis.harmless))))
        yield from self._listed("unchecked", [f"{inert(text)}." for text in diagnosis.unchecked])

    def _listed(self, label: str, items: list[str]) -> Iterator[str]:
        if len(items) > BRIEF_ITEMS:
            items = [*items[: BRIEF_ITEMS - 1], f"{len(items) - BRIEF_ITEMS + 1} more, which the JSON report lists."]
        for item in items:
            yield f"{paint(label, self._colour, bold=True)}: {item}"

    def _brief_finding(self, finding: Finding) -> str:
        return f"{headline(finding)} ({location(finding.chain[-1].node.site)})."

    def _finding(self, finding: Finding) -> Iterator[str]:
        yield paint(headline(finding), self._colour, fg="red", bold=True)
        yield ""
        for step, origin in enumerate(finding.chain, start=1):
            yield from self._origin(step, origin)
        yield from _wrapped(f"{len(finding.chain) + 1}. {_spread(finding)}", "", "   ")
        yield ""
        first, *rest = _wrapped(f"help: {help_for(finding)}", "", "      ")
        yield paint("help", self._colour, fg="cyan", bold=True) + first.removeprefix("help")
        yield from rest

    def _origin(self, step: int, origin: Origin) -> Iterator[str]:
        node, site = origin.node, origin.node.site
        verb = {"computed": f"made by {inert(node.op)}", "constant": "written"}.get(origin.source, "came in")
        if origin.source == "computed" and (name := derivative_of(origin)):
            verb = f"made by the derivative of {inert(name)}"
            verb += ", as nandebug computes it," if site and site.framework == "nandebug" else ""
        rank = "" if origin.rank is None else f" on rank {origin.rank}"
        title = f"{step}. {word(origin)} {verb}{rank} at {location(site)}"
        if origin.key in self._shown:
            yield f"{title}, as above."
            return
        self._shown.add(origin.key)
        if site and (site.module or (site.line and site.function != "<module>")):
            title += f", in module {inert(site.module)}" if site.module else f", in {inert(site.function)}"
        if site and site.phase == "optimizer" and node.name:
            title += f", updating {inert(node.name)}"
        if origin.step is not None or origin.lane is not None:
            counted = {"step": origin.step, "batch lane": origin.lane}
            title += f" ({', '.join(f'{what} {n:,}' for what, n in counted.items() if n is not None)}, counting from 0)"
        elif origin.iteration > 1 and (origin.source == "computed" or not (site and site.library)):
            title += f" (pass {origin.iteration:,} of this line)"
        yield paint(title, self._colour, bold=True)
        if site:
            yield from self._source(site, with_library=origin.source == "computed")
        cause = explain(origin)
        yield from _wrapped(inert(_extent(origin) + cause.message), "   ", "   ")
        if origin.sample:
            batch, position = origin.sample
            yield f"   That is sample {position} of batch {batch} from the loader, counting from 0."
        if cause.because:
            yield from _wrapped(inert(cause.because), "   ", "   ")
        if origin.inf is None and (run_up := _run_up(origin)):
            yield f"   {run_up}"

    def _source(self, site: Site, with_library: bool) -> Iterator[str]:
        indent = len(site.source) - len(site.source.lstrip())
        start = max(site.start, indent)
        before, span, after = (
            site.source[indent:start],
            site.source[start : site.end],
            site.source[max(site.end, start) :],
        )
        before, span, after = (inert(part.replace("\t", " ")) for part in (before, span, after))
        if len(before + span + after) > 2 * WIDTH:
            before, span, after = f"...{before[-30:]}", span[: WIDTH - 10], "..."
        if before or span or after:
            yield f"       {before}{span}{after}"
        if span:
            yield "       " + " " * _columns(before) + paint("^" * _columns(span), self._colour, fg="red", bold=True)
        if with_library and site.library and site.library.file:
            inside = f"{short_path(site.library.file)}:{site.library.line}, in {inert(site.library.function)}"
            yield paint(f"       inside {inside}", self._colour, dim=True)
            if site.library.source:
                yield paint(f"           {inert(site.library.source[:WIDTH])}", self._colour, dim=True)


def _columns(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _wrapped(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def _extent(origin: Origin) -> str:
    size = origin.node.size
    if not origin.index:
        return ""
    amount = (
        f"All {size:,} elements"
        if 1 < size == origin.count
        else f"{origin.count:,} of {size:,} element{'s' * (size != 1)}"
    )
    which = "among them" if "not_first" in origin.marks else "first at" if origin.count > 1 else "at"
    if origin.column is not None:
        column = f" of column {origin.column!r}" if origin.column else ""
        return f"{origin.count:,} element{'s' * (origin.count != 1)}, {which} row {origin.index[0]}{column}: "
    library = origin.node.site and origin.node.site.library
    if library and library.package == "pandas" and len(origin.index) == 2:
        return f"{amount}: "  # pandas's own layout, whose positions would mislead
    name = f" of `{origin.node.name}`" if origin.node.op == "input" and origin.node.name else ""
    return f"{amount}{name}, {which} {list(origin.index)}: "


def _run_up(origin: Origin) -> str | None:
    """For the operand whose size changed most."""
    best, widest = None, math.log(1.5)
    for item in origin.evidence:
        logs = [math.log(size) for size in item.run_up if size and 0 < size < math.inf]
        if len(logs) > 2 and max(logs) - min(logs) >= widest:
            best, widest = (item, logs), max(logs) - min(logs)
    if best is None:
        passes = max((len([size for size in item.run_up if size]) for item in origin.evidence), default=0)
        passes *= all(None not in item.run_up[-2:] for item in origin.evidence if item.name)
        return f"Its operands kept their size over the last {passes} passes." if passes >= 8 else None
    item, logs = best
    bars = "".join(_BARS[round((size - min(logs)) / widest * (len(_BARS) - 1))] for size in logs)
    first, last = (numbers.spell(f"{math.exp(size):.3g}") for size in (logs[0], logs[-1]))
    subject = f"`{inert(item.name)}`" if item.name else "its operand"
    subject = "a term of the derivative" if not item.name and derivative_of(origin) else subject
    return f"size of {subject} over the last {len(logs)} passes: {bars}  {first} to {last}"


def _spread(finding: Finding) -> str:
    result, origin = finding.result, finding.chain[-1]
    if result is None:
        dropped = f" It was dropped by {_dropper(origin)}." if origin.dropped_by else ""
        return f"It reached no result, but strict mode counts every NaN.{dropped}"
    count, complete = _ops_between(origin, result.node)
    if origin not in result.node.origins:
        return f"A collective op took it to another rank, where it reached {_value(result)}."
    name = result.node.name and f"`{inert(result.node.name)}`"
    fate = f"{_LEFT_AS[result.how]} at {location(result.site)}"
    if count == 0:
        unhandled = "The program only tested it." if "tested" in origin.marks else "No later op handled it."
        text = unhandled if result.how in ("unread", "named", "weights") else f"It was {fate}."
    else:
        end = f"{name} ({location(result.site)})" if result.how in ("unread", "named", "weights") else f"{name}, {fate}"
        steps = f"{'' if complete else 'at least '}{count:,} more op{'s' * (count != 1)}"
        text = f"It spread through {steps} to {end if name else f'the value {fate}'}."
    if not (result.node.nans or result.node.infs):
        text += " A comparison or a cast on the way turned it into ordinary-looking numbers."
    if result.how == "skipped":
        text += " No smaller scale can cure it."
    if result.node.opaque:
        through = "code that cannot be seen" if result.node.opaque == "input" else inert(result.node.opaque)
        text += f" Single elements could not be followed through {through}, so all that went into it is blamed."
    return text


def _ops_between(origin: Origin, end: Node) -> tuple[int, bool]:
    """The ops after the origin that carried it to this node, and whether the graph still has them all."""
    seen, stack = {end}, [end]
    while stack:
        for operand in stack.pop().operands:
            if operand not in seen and origin in operand.origins:
                seen.add(operand)
                stack.append(operand)
    carriers = [node for node in seen if node.id > origin.node.id and node.op not in ("view", "update")]
    complete = not any(node.cut for node in carriers)
    return len(carriers) if complete else max(len(carriers), end.spread - origin.node.spread), complete


def _dropper(origin: Origin) -> str:
    op, site = origin.dropped_by or ("", None)
    if site and site.library and site.framework != "torch" and site.library.entry[0] not in "_<":
        op = site.library.entry
    return f"{inert({'getitem': 'indexing', 'setitem': 'assignment'}.get(op, op))} at {location(site)}"


def _harmless(origin: Origin) -> str:
    node = origin.node
    library = node.site and node.site.library
    maker = (
        library.entry if library and library.entry[0] not in "_<" and not (node.site and node.site.module) else node.op
    )
    maker = f"the derivative of {name}" if (name := derivative_of(origin)) else maker
    source = {"constant": "written", "input": "in the input"}.get(origin.source, f"from {inert(maker)}")
    if origin.allowed:
        fate = "allowed"
    elif origin.expected and origin.dropped_by and origin.dropped_by[0] == "assert":
        fate = f"expected by the assertion at {location(origin.dropped_by and origin.dropped_by[1])}"
    else:
        fate = f"dropped by {_dropper(origin)}" if origin.dropped_by else "which spoiled no result"
    return f"{word(origin)} {source} at {location(node.site)}, {fate}."
