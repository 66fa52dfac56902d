"""Why an op made a NaN or an Inf, told with its operand values, and what to change. docs/causes.md lists them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from nandebug.diagnose import numbers
from nandebug.diagnose.background import background, masked_row
from nandebug.diagnose.fixes import FIXES
from nandebug.graph import Evidence, Origin, ops

_SIGNS = {"add": "+", "subtract": "-", "multiply": "×", "divide": "/", "floor_divide": "//", "remainder": "%"}
_SIGNS |= {"power": "**", "float_power": "**"}
_GROWING = ops.SUMS | ops.PRODUCTS | ops.CONTRACTIONS | ops.VARIANCES | ops.DIVISIONS | ops.EXPONENTIALS | ops.POWERS
_GROWING |= {"det", "norm", "vector_norm", "hypot", "ldexp", "gamma", "beta", "binom", "i0", "iv", "matrix_power"}
_GROWING |= {"polyval", "absolute", "exp10", "fft", "rfft", "ifft", "irfft", "round"}
# Functions of a probability or a correlation, which are infinite at the ends of their range.
_BOUNDED = {"arcsin": "-1 to 1", "arccos": "-1 to 1", "arctanh": "-1 to 1", "erfinv": "-1 to 1"}
_BOUNDED |= {"logit": "0 to 1", "ndtri": "0 to 1", "arccosh": "1 and above"}
_GAMMAS = {"gamma", "gammaln", "loggamma", "psi", "digamma"}
_PERIODIC = {"sin", "cos", "tan", "remainder", "fmod", "sinc"}


@dataclass(frozen=True)
class Cause:
    slug: str
    summary: str  # a few words, for a headline
    message: str  # the facts
    root: str | None = None  # the slug of what lies one step further back
    because: str | None = None  # and that, in words
    fix: str | None = None  # a key of `FIXES`, where it is not the slug

    @property
    def help(self) -> str:
        return FIXES[self.fix or self.root or self.slug]


def explain(origin: Origin) -> Cause:
    if origin.source != "computed":
        return _brought_in(origin)
    rules = _NAN_RULES if origin.kind == "nan" else _INF_RULES
    cause = next(filter(None, (rule(origin) for rule in rules)), None) or _unknown(origin)
    behind = background(origin, cause.slug)
    return replace(cause, root=behind[0], because=behind[1]) if behind else cause


def word(origin: Origin) -> str:
    return "NaN" if origin.kind == "nan" else "-Inf" if origin.negative else "Inf"


def expression(origin: Origin) -> str:
    """The op with the numbers of the origin's first element."""
    op, values = origin.node.op, [numbers.value_of(item) for item in origin.evidence]
    if any(item.count != 1 for item in origin.evidence):
        return f"{op} of {' with '.join(dict.fromkeys(values))}"
    if op in _SIGNS and len(values) == 2:
        left, right = (
            f"({value})" if value[0] == "-" and (i or "pow" in op) else value for i, value in enumerate(values)
        )
        return f"{left} {_SIGNS[op]} {right}"
    return f"{op}({', '.join(values)})" if values else op


def _has(origin: Origin, trait: str, position: int | slice = slice(None)) -> bool:
    items = origin.evidence[position] if isinstance(position, slice) else origin.evidence[position:][:1]
    return any(trait in item.traits for item in items)


def _from_inf(origin: Origin) -> bool:
    return origin.inf is not None or _has(origin, "+inf") or _has(origin, "-inf")


def _operator(origin: Origin) -> str:
    """`add.at` and `subtract.outer` go wrong as `add` and `subtract` do."""
    return origin.node.op.partition(".")[0]


def _brought_in(origin: Origin) -> Cause:
    what, site = word(origin), origin.node.site
    called = site and re.search(r"([\w.]+)\(", site.source[site.start : site.end])
    callee = called[1] if called else "code that cannot be seen"
    callee = f"{site.library.package}'s {site.library.entry}" if site and site.library else callee
    if origin.source == "constant":
        return Cause("constant", f"the program wrote {what}", f"{what} is written here as a constant.")
    if origin.source == "uninitialized":
        message = "the array came from np.empty, and nothing that could be seen wrote there."
        return Cause("uninitialized_memory", "uninitialised memory was read", message)
    if origin.source == "fill":
        return Cause(
            "missing_value", f"{callee} marked a value as missing", f"{callee} put {what} where it had no value."
        )
    if origin.source == "library":
        message = f"{callee} returned {what}. No recorded op computed it, so the cause is unknown."
        return Cause("unseen_code", f"{callee} returned {what}", message)
    index = origin.index
    where = f" in row {index[0]}, column {index[1]}" if len(index) == 2 else ""
    message = f"the data already held {what}{where}."
    return Cause(f"{origin.kind}_in_input", f"the input held {what}{where}", message)


def _unknown(origin: Origin) -> Cause:
    told = f"{expression(origin)} gave {word(origin)}"
    if origin.inf is not None:
        return Cause(
            "inf_operand", f"{origin.node.op} of an Inf", f"{origin.node.op} gave NaN for an infinite operand."
        )
    return Cause("unknown", f"{origin.node.op} gave {word(origin)}", f"{told}. The cause is unknown.")


def _too_little_data(origin: Origin) -> Cause | None:
    op, data = origin.node.op, origin.evidence[0] if origin.evidence else None
    if data is None or _from_inf(origin):
        return None
    if data.count == 0:
        return Cause("empty_reduction", f"{op} of no values", f"{op} of no values is 0 / 0.")
    if op == "corrcoef" and data.count > 1 and _has(origin, "constant"):
        message = "one variable never varies, so its correlation is 0 / 0."
        return Cause("zero_over_zero", "0 / 0 for a variable that never varies", message, fix="constant_column")
    if op in ops.VARIANCES and "finite" in data.traits and (data.count <= 2 or not _too_large(origin)):
        count = f"{data.count} value{'s' * (data.count != 1)}"
        return Cause(
            "too_few_samples", f"{op} of {count}", f"{op} of {count} leaves no degree of freedom to divide by."
        )
    return None


def _too_large(origin: Origin) -> bool:
    return _has(origin, "huge")


def _masked_softmax(origin: Origin) -> Cause | None:
    if not masked_row(origin):
        return None
    message = f"{expression(origin)}: every score in this row is -Inf, so softmax has nothing to choose."
    return Cause("fully_masked_row", "a softmax row is fully masked", message)


def _indeterminate(origin: Origin) -> Cause | None:
    op, told = _operator(origin), expression(origin)
    if op in ops.DIVISIONS and _has(origin, "all_zero", -1) and not _from_inf(origin):
        return Cause("zero_over_zero", "0 / 0", f"{told} has no value.")
    if op in ("remainder", "fmod", "divmod") and _has(origin, "all_zero", -1):
        return Cause("remainder_by_zero", "a remainder by 0", f"{told} has no value.")
    if not _from_inf(origin):
        return None
    if op in ops.DIVISIONS:
        return Cause("inf_over_inf", "Inf / Inf", f"{told} has no value.")
    if op in _PERIODIC:
        return Cause("periodic_of_inf", f"{op} of Inf", f"{told} has no value.")
    one_sign = not _has(origin, "negative") and _has(origin, "zero")
    if op in ops.PRODUCTS or (op in ops.CONTRACTIONS and (_has(origin, "zero_meets_inf") or one_sign)):
        return Cause("zero_times_inf", "0 × Inf", f"{told}{' has no value' if '×' in told else ' meets 0 × Inf'}.")
    if op in ops.SUMS | ops.VARIANCES | ops.CONTRACTIONS:
        return Cause("inf_minus_inf", "Inf - Inf", f"{told}{' has no value' if op in _SIGNS else ' meets Inf - Inf'}.")
    return None


def _outside_domain(origin: Origin) -> Cause | None:
    op, told = origin.node.op, expression(origin)
    # An operand that was overwritten in place leaves no traits, but these ops fail in one way only.
    if op == "sqrt":
        return Cause("sqrt_of_negative", "sqrt of a negative number", f"{told}. sqrt takes 0 and above.")
    if op in ops.LOGARITHMS:
        bound = "-1" if op == "log1p" else "0"
        return Cause("log_of_negative", f"{op} of a number below {bound}", f"{told}. {op} takes numbers above {bound}.")
    if op in _BOUNDED:
        return Cause("outside_domain", f"{op} outside {_BOUNDED[op]}", f"{told}. {op} takes {_BOUNDED[op]}.")
    if op in ops.POWERS and _has(origin, "negative", 0):
        message = f"{told}. A negative number has no real fractional power."
        return Cause("fractional_power_of_negative", "a fractional power of a negative number", message)
    return None


def _pole(origin: Origin) -> Cause | None:
    op, told = _operator(origin), expression(origin)
    if op in ops.DIVISIONS and _has(origin, "all_zero", -1):
        return Cause("divide_by_zero", "a division by 0", f"{told}.")
    if op in ops.POWERS and _has(origin, "all_zero", 0):
        return Cause("divide_by_zero", "a negative power of 0", f"{told}, which is a division by 0.")
    if op in ops.LOGARITHMS:
        return Cause("log_of_zero", f"{op} of {-1 if op == 'log1p' else 0}", f"{told}.")
    if op in _BOUNDED or (op in _GAMMAS and (_has(origin, "all_zero") or _has(origin, "negative"))):
        return Cause("pole", f"{op} at a pole", f"{told}. {op} is infinite there.")
    return None


def _narrowing(origin: Origin) -> Cause | None:
    if origin.node.op not in ops.MOVES or origin.node.dtype is None:
        return None
    name = origin.node.dtype.name
    source = origin.evidence[-1:]
    value = numbers.value_of(source[0]) if source and source[0].count == 1 else "a value"
    message = f"{value} does not fit in {name}, which holds up to {numbers.largest(origin.node.dtype)}."
    return Cause("narrowing_cast", f"a cast overflowed {name}", message + _wider_type(origin))


def _overflow(origin: Origin) -> Cause | None:
    op, dtype = _operator(origin), origin.node.dtype
    if op not in _GROWING or dtype is None or (origin.kind == "nan" and not _too_large(origin)):
        return None
    limit = f"exp({numbers.log_of_largest(dtype):.4g})" if op in ("exp", "expm1") else numbers.largest(dtype)
    message = f"{expression(origin)}. {dtype.name} holds up to {limit}.{_wider_type(origin)}"
    in_logs = {"exp": "overflow_in_exp", "det": "overflow_in_det", "gamma": "overflow_in_gamma"}
    fix = (
        "divergence"
        if _grew(origin) and op != "exp"
        else in_logs.get(op, "overflow_in_product" if "prod" in op else None)
    )
    return Cause("overflow", f"{op} overflowed {dtype.name}", message, fix=fix)


def _grew(origin: Origin) -> bool:
    """Pass after pass, and not in one jump."""
    for item in origin.evidence:
        sizes = [size for size in item.run_up if size]
        if len(sizes) > 3 and sizes[-1] > sizes[-2] > 2 * sizes[0]:
            return True
    return False


def _wider_type(origin: Origin) -> str:
    needed = _log_of_result(origin.node.op, origin.evidence)
    own = numbers.log_of_largest(origin.node.dtype)
    if needed is None or own > 700:
        return ""
    for name, limit in (("float32", 88.72), ("float64", 709.78)):
        if own + 1 < limit and needed < limit:
            return f" In {name} it would have stayed finite."
    return " It would overflow float64 too." if origin.node.op == "exp" else ""


def _log_of_result(op: str, evidence: list[Evidence]) -> float | None:
    """A bound on the logarithm of the true result's size."""
    sizes = [numbers.magnitude(item) for item in evidence]
    known = [size for size in sizes if size]
    if not known or None in sizes:
        return None
    logs, count = [math.log(size) for size in known], max(item.count for item in evidence)
    if op in ops.EXPONENTIALS:
        return known[0]
    if op in ops.MOVES | ops.SUMS:
        return max(logs) + math.log(2 * count)
    if op in ops.POWERS and len(known) == 2:
        return abs(logs[0]) * known[1]
    if op in ops.DIVISIONS:
        return sum(map(abs, logs))
    if "prod" in op:
        return max(logs[0], 0) * count
    if op in ops.PRODUCTS | ops.CONTRACTIONS | ops.VARIANCES | {"norm"}:
        return sum(logs) * (2 if len(logs) == 1 else 1) + math.log(4 * count)
    return None


Rule = Callable[[Origin], Cause | None]
_NAN_RULES: list[Rule] = [_narrowing, _too_little_data, _masked_softmax, _indeterminate, _outside_domain, _overflow]
_INF_RULES: list[Rule] = [_narrowing, _pole, _too_little_data, _overflow]
