"""The `Flow` of each family of ATen ops. One that does not fit a call is followed as a whole."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nandebug.frameworks.torch.catalog import Op
from nandebug.graph.ops import names
from nandebug.recording.blame import Blame, Taint
from nandebug.recording.flow import (
    Axes,
    Elements,
    Flow,
    Term,
    along,
    elementwise,
    fallback,
    reduction,
    running,
    selection,
    trailing,
    unpaired,
)

# An op's arguments by name, with `Elements` in place of its tensors and of the numbers that it computes with.
Named = dict[str, Any]


_ELEMENTWISE = names("""to_copy to type_as clone contiguous copy fill full full_like new_full scalar_tensor dropout
    lift_fresh_copy dropout_backward unscale log_sigmoid_forward log_sigmoid_backward mse_loss_backward isnan isinf
    isfinite smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward leaky_relu_backward floor_divide
    elu_backward hardtanh_backward softplus_backward prelu_kernel complex polar to_dense to_sparse coalesce""")
_LOSSES = names("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits l1_loss")
_REDUCTIONS = names("""sum nansum mean prod max min amax amin aminmax argmax argmin any all var std var_mean std_mean
    norm vector_norm logsumexp median nanmedian count_nonzero""")
_ALONG = names("softmax safe_softmax log_softmax softmax_backward_data log_softmax_backward_data sort topk glu")
_RUNNING = names("cumsum cumprod logcumsumexp cummax cummin")
# The arguments that hold elements.
_MOVES: dict[str, tuple[str, ...]] = dict.fromkeys(
    names("index index_select gather take flip roll repeat tril triu masked_select diag_embed pixel_shuffle reshape"),
    ("self",),
)
_MOVES |= dict.fromkeys(names("select_backward slice_backward diagonal_backward"), ("grad_output",))
_MOVES |= dict.fromkeys(names("cat stack"), ("tensors",))
_MOVES |= dict.fromkeys(names("masked_fill index_fill constant_pad_nd"), ("self", "value"))
_MOVES |= dict.fromkeys(names("index_put index_put_impl"), ("self", "values"))
_MOVES |= dict.fromkeys(names("scatter slice_scatter select_scatter"), ("self", "src", "value"))
_MOVES |= dict.fromkeys(names("masked_scatter index_copy"), ("self", "source"))
_MOVES |= {"embedding": ("weight",)}
# By argument, the names of its last axes; the axes before those broadcast.
_CONTRACTIONS: dict[str, tuple[dict[str, str], str]] = {
    **dict.fromkeys(("mm", "bmm"), ({"self": "ik", "mat2": "kj"}, "ij")),
    **dict.fromkeys(("addmm", "addmm_activation"), ({"self": "ij", "mat1": "ik", "mat2": "kj"}, "ij")),
    "baddbmm": ({"self": "ij", "batch1": "ik", "batch2": "kj"}, "ij"),
    "matmul": ({"self": "ik", "other": "kj"}, "ij"),
    "mv": ({"self": "ik", "vec": "k"}, "i"),
    "addmv": ({"self": "i", "mat": "ik", "vec": "k"}, "i"),
    "linear": ({"input": "k", "weight": "jk", "bias": "j"}, "j"),
}
_NOT_REPLAYED = ("dtype", "device", "layout", "pin_memory", "out")


def flow_of(op: Op, named: Named, data: list[Elements], shape: tuple[int, ...]) -> Flow:
    ndim = len(shape)
    family = _family(op, named)
    try:
        flow = family(op, named, data, ndim) if family else None
        if flow and flow.moved:
            flow.moved.labels = np.broadcast_to(flow.moved.labels, shape)
    except (ValueError, TypeError, LookupError, RuntimeError, AttributeError):
        flow = None
    return flow if flow and flow.fits(ndim) else fallback(data, ndim)


def _family(op: Op, named: Named) -> Callable[[Op, Named, list[Elements], int], Flow] | None:
    aten = op.aten
    if aten == "where":
        return _where
    if aten in _MOVES and not (named.get("accumulate") or named.get("reduce")):
        return _moved
    if op.pointwise or aten in _ELEMENTWISE or (aten in _LOSSES and named.get("reduction") == 0):
        return _elementwise
    if aten in _REDUCTIONS:
        return _reduction
    if aten in _CONTRACTIONS:
        return _contraction
    if aten in _ALONG | _RUNNING:
        return _along
    if aten == "nll_loss_forward":
        return _picked
    if "backward" in aten:
        return None
    layers = {"layer_norm": _last_axes, "rms_norm": _last_axes, "batch_norm": _by_channel, "conv": _convolution}
    layers |= {"attention": _attention, "pool": _by_sample_and_channel, "upsample": _by_sample_and_channel}
    return next((family for word, family in layers.items() if word in aten), None)


def _elementwise(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    return elementwise(data, ndim)


def _where(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    condition, first, other = (named[name] for name in op.arguments[:3])
    blames: dict[int, Blame] = {}
    labels = [_labels(each, blames).numpy() for each in (condition, first, other)]
    return Flow([], trailing(ndim), moved=Taint(selection(condition.values, *labels), blames))


def _labels(elements: Any, blames: dict[int, Blame]) -> torch.Tensor:
    if not isinstance(elements, Elements):
        return torch.zeros((), dtype=torch.int32, device="cpu")  # a finite Python number
    if elements.coords:
        raise ValueError
    if elements.taint is None:
        return torch.zeros(elements.shape, dtype=torch.int32, device="cpu")
    blames.update(elements.taint.blames)
    return torch.from_numpy(np.array(elements.taint.labels))


def _moved(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    """An op that only moves elements is run again on their labels."""
    blames: dict[int, Blame] = {}

    def replayed(argument: Any, holds_elements: bool) -> Any:
        if isinstance(argument, list):
            return [replayed(item, holds_elements) for item in argument]
        if not isinstance(argument, Elements):
            return 0 if holds_elements else argument
        if not holds_elements:
            return torch.from_numpy(np.array(argument.values))
        labels = _labels(argument, blames)
        return labels.item() if argument.node and argument.node.op == "constant" else labels

    arguments = {
        name: replayed(each, name in _MOVES[op.aten]) for name, each in named.items() if name not in _NOT_REPLAYED
    }
    positional = [arguments.pop(name) for name in op.arguments[: op.positional] if name in arguments]
    return Flow([], trailing(ndim), moved=Taint(op.operator(*positional, **arguments).numpy(), blames))


def _reduction(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    operand, dims = named["self"], named.get("dim")
    rank = len(operand.shape)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return reduction(operand, {dim % max(rank, 1) for dim in dims}, ndim)


def _along(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    dim = range(ndim)[named.get("dim", -1)]
    return running(data, dim, ndim) if op.aten in _RUNNING else along(data, [dim], ndim)


def _ending(letters: Axes, rank: int) -> Axes:
    return [*trailing(rank - len(letters)), *letters[max(len(letters) - rank, 0) :]]


def _contraction(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    operands, output = _CONTRACTIONS[op.aten]
    if op.aten == "matmul" and any(len(operand.shape) < 2 for operand in data):
        raise ValueError
    given = {name: named[name] for name in operands if isinstance(named.get(name), Elements)}
    terms = [Term(operand, _ending(operands[name], len(operand.shape))) for name, operand in given.items()]
    return Flow(terms, _ending(output, ndim))


def _picked(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    """`nll_loss` reads one score of each row."""
    scores, target = named["self"], named["target"].values[..., None]
    gate = (np.arange(scores.shape[-1]) == target) & (target != named["ignore_index"])
    others = [Term(operand, ["weight"]) for operand in [named.get("weight")] if operand]
    return Flow([Term(scores, range(len(scores.shape)), gate), *others], range(ndim))


def _last_axes(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    mixed = len(named["normalized_shape"])
    rows = Term(data[0], [*trailing(ndim)[: ndim - mixed], *unpaired(mixed)])
    return Flow([rows, *elementwise(data[1:], ndim).terms], trailing(ndim))


def _by_channel(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    """In training, the batch's statistics stand in for the running ones."""
    training = named.get("training", "no_training" not in op.aten)
    rank = len(data[0].shape)
    axes: Axes = ["channel" if own == 1 else own for own in range(rank)]
    if ndim == 1:
        return Flow([Term(data[0], axes), Term(named["written"], ["channel"])], ["channel"])
    running = [named.get(name) for name in ("running_mean", "running_var") if training]
    terms = [Term(data[0], axes), *(Term(each, ["channel"]) for each in data[1:] if each not in running)]
    return Flow(terms, [axis if axis == "channel" or not training else None for axis in axes])


def _convolution(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    if named.get("transposed") or "transpose" in op.aten:
        raise ValueError
    terms = [Term(data[0], ["sample", *unpaired(ndim - 1)])]
    terms += [Term(each, ["channel", *unpaired(len(each.shape) - 1)]) for each in data[1:]]
    return Flow(terms, ["sample", "channel", *unpaired(ndim - 2)])


def _by_sample_and_channel(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    return Flow([Term(data[0], [0, 1, *unpaired(ndim - 2)])], [0, 1, *unpaired(ndim - 2)])


def _attention(op: Op, named: Named, data: list[Elements], ndim: int) -> Flow:
    axes = {"query": "qd", "key": "kd", "value": "kv", "attn_mask": "qk", "attn_bias": "qk"}
    given = {name: named[name] for name in axes if isinstance(named.get(name), Elements)}
    if len(given) != len(data):
        raise ValueError
    return Flow([Term(each, _ending(axes[name], len(each.shape))) for name, each in given.items()], _ending("qv", ndim))
