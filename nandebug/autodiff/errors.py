"""Why a derivative cannot be had."""

from pathlib import PurePath

from nandebug.graph import Node


class DerivativeError(ValueError):
    """The derivative that was asked for cannot be computed rightly from this graph."""


class NoRule(Exception):
    """Raised by a rule, with the rest of the sentence "cannot differentiate OP at FILE:LINE: ..."."""


def described(node: Node) -> str:
    """As in "`w` (input at fit.py:12)"."""
    site, what = node.site, node.op
    if site is not None:
        place = f"{PurePath(site.file).name}:{site.line}" if site.line else site.function
        what += f" (inside {site.library.package}'s {site.library.entry})" if site.library else ""
        what += f" at {place}"
    return f"`{node.name}` ({what})" if node.name else what


def refusal(node: Node, reason: object) -> DerivativeError:
    return DerivativeError(f"cannot differentiate {described(node)}: {reason}")
