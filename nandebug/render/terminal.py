"""What a stream can show, and keeping users' text from acting on it."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import IO

import click

from nandebug.graph import Site

# Control characters, and those that reorder or break a line.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_SYMBOLS, _STAND_INS = "├└│─·⋮×▁▂▃▄▅▆▇█", "|`|-.:x_.-:=+*#"
_TO_ASCII = str.maketrans(_SYMBOLS, _STAND_INS)


def inert(text: str) -> str:
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def has_colour(stream: IO[str]) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return hasattr(stream, "isatty") and stream.isatty()


def columns_of(stream: IO[str]) -> int | None:
    """None unless it is a terminal that knows its width."""
    return (os.get_terminal_size(stream.fileno()).columns or None) if stream.isatty() else None


def paint(text: str, colour: bool, *, fg: str | None = None, bold: bool | None = None, dim: bool | None = None) -> str:
    return click.style(text, fg=fg, bold=bold, dim=dim) if colour else text


def encodable(text: str, encoding: str | None) -> str:
    encoding = encoding or "utf-8"
    if _SYMBOLS.encode(encoding, "ignore").decode(encoding) != _SYMBOLS:
        text = text.translate(_TO_ASCII)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write(text: str, stream: IO[str]) -> None:
    stream.write(encodable(text, getattr(stream, "encoding", None)))


def location(site: Site | None) -> str:
    if site is None:
        return "an unknown line"
    if site.cell is not None:
        return f"Cell In[{site.cell}], line {site.line}"
    return f"{short_path(site.file)}:{site.line}" if site.line else f"{inert(site.function)} in {short_path(site.file)}"


def short_path(file: str) -> str:
    try:
        return _short_path(file, Path.cwd())
    except OSError:
        return inert(file)


@lru_cache(maxsize=1024)
def _short_path(file: str, cwd: Path) -> str:
    path = Path(file)
    for number, part in enumerate(path.parts):
        if part in ("site-packages", "dist-packages"):
            return inert(str(Path(*path.parts[number + 1 :])))
    return inert(str(path.relative_to(cwd)) if path.is_relative_to(cwd) else file)
