"""The likely cause of a NaN or an Inf that `guard` found, and that no replay could show being made."""

from nandebug.diagnose import numbers
from nandebug.diagnose.cause import Cause, has, word
from nandebug.graph import Origin


def likely_cause(origin: Origin) -> Cause:
    node, what = origin.node, word(origin)
    if node.site is None or node.site.phase != "optimizer":
        backward = node.site and node.site.phase == "backward"
        when = "after the backward pass, so that or the forward pass made it" if backward else "after the step"
        return Cause("unreplayed", "the op that made it is not known", f"{what} was found {when}.")
    told = f"the optimizer wrote {what} from a finite gradient"
    told += f", {numbers.value_of(origin.evidence[0])}." if origin.evidence else "."
    size = numbers.magnitude(origin.evidence[0]) if origin.evidence else None
    if has(origin, "huge") or (node.op == "sgd" and origin.kind == "inf"):
        message = f"{told} Most likely the update overflowed: {node.dtype} holds up to {numbers.largest(node.dtype)}."
        return Cause("overflow", f"the optimizer's update overflowed {node.dtype}", message, fix="divergence")
    if node.dtype is not None and node.dtype.name == "float16" and node.op != "sgd" and (size or 0) < 1:
        message = f"{told} Most likely it divided by 0: in float16 its eps rounds to 0, as does a small square."
        return Cause("optimizer_eps_underflow", "the optimizer's eps is 0 in float16", message)
    if node.op == "rmsprop" and origin.kind == "nan":
        message = f"{told} Most likely its estimate of a variance fell below 0, and it took the root of that."
        return Cause(
            "sqrt_of_negative", "sqrt of a negative number in the optimizer", message, fix="optimizer_rounding"
        )
    return Cause("unreplayed", "the optimizer wrote it", f"{told} Check its settings and its state.")
