"""The operators that hold graphs or lists of tensors. We run these ourselves, to follow what is inside."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx

from nandebug.frameworks.onnx.flows import Call
from nandebug.frameworks.onnx.kernels import NodeFailed
from nandebug.graph import Site
from nandebug.recording import flow
from nandebug.recording.evaluation import Evaluation, Loop, Stack, Stopped, boxed, unboxed
from nandebug.recording.flow import Elements

MAX_PASSES = 100_000
MAX_BLIND_PASSES = 1000  # once the condition rests on a NaN


@dataclass
class Step:
    """A node that is about to run."""

    call: Call
    op: str
    site: Site
    evaluation: Evaluation
    captured: list[Elements]  # what its graphs read from around them
    run_graph: Callable[[onnx.GraphProto, list[Elements]], list[Elements]]

    @property
    def names(self) -> list[str | None]:
        return [name for name in self.call.node.output if name]

    def holding(self, content: Any) -> list[Elements]:
        """A sequence is a list of `Elements`, which keep their own labels. An empty optional is None."""
        return self.evaluation.computed(self.op, self.call.operands, [boxed(content)], self.site, _whole, self.names)

    def passing_on(self, values: list[Elements], controls: list[Elements]) -> list[Elements]:
        return self.evaluation.passed_on(self.op, values, controls, self.site, self.names)

    def loop(self) -> Loop:
        return Loop(self.evaluation, self.op, [*self.call.operands, *self.captured], self.site)

    def carried(self, state: list[Elements], inputs: Any) -> list[Elements]:
        return [self.evaluation.carried(value, self.site, each.name) for value, each in zip(state, inputs, strict=True)]


def _whole(*_: int) -> None:
    return None


def _no_rows(output: onnx.ValueInfoProto) -> Any:
    tensor = output.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    return np.zeros([0, *(max(axis.dim_value, 0) for axis in tensor.shape.dim)], dtype)


def _if(step: Step) -> list[Elements]:
    (condition,) = step.call.operands
    branch = step.call.setting("then_branch" if condition.values.item() else "else_branch")
    return step.passing_on(step.run_graph(branch, []), [condition])


def _loop(step: Step) -> list[Elements]:
    body, operands = step.call.setting("body"), iter(step.call.operands)
    limit, condition = (next(operands) if name else None for name in [*step.call.node.input, "", ""][:2])
    state = list(operands)
    evaluation, loop, passes = step.evaluation, step.loop(), []
    condition = condition or evaluation.input(np.array(True), step.site, source="constant")
    for number in range(limit.values.item()) if limit else count():
        if not condition.values.item():
            break
        # A test for convergence is never met by a NaN.
        if number >= (MAX_BLIND_PASSES if condition.taint else MAX_PASSES):
            message = f"{step.site.function} had not ended after {number:,} passes"
            raise Stopped(step.site, [condition], message)
        with loop.passing(number) as outputs:
            counter = evaluation.input(np.array(number, np.int64), step.site, body.input[0].name)
            outputs += step.run_graph(body, [counter, *step.carried([condition, *state], body.input[1:])])
        condition, state = outputs[0], outputs[1 : 1 + len(state)]
        passes.append(outputs[1 + len(state) :])
    stacks = [
        Stack([rows[n] for rows in passes], _no_rows(each)) for n, each in enumerate(body.output[1 + len(state) :])
    ]
    return loop.outputs([*state, *stacks], list(step.call.node.output), [condition, *filter(None, [limit])])


def _scan(step: Step) -> list[Elements]:
    call, body = step.call, step.call.setting("body")
    if call.opset < 9:
        raise NodeFailed("Scan of opset 8 is not supported: convert the model with onnx.version_converter")
    held = len(call.operands) - call.setting("num_scan_inputs")
    state, sequences = call.operands[:held], call.operands[held:]
    axes = call.setting("scan_input_axes", [0] * len(sequences))
    axes = [range(len(sequence.shape))[axis] for sequence, axis in zip(sequences, axes, strict=True)]
    backwards = call.setting("scan_input_directions", [0] * len(sequences))
    lengths = {sequence.shape[axis] for sequence, axis in zip(sequences, axes, strict=True)}
    if len(lengths) != 1:
        raise NodeFailed(f"its sequences differ in length: {sorted(lengths)}")
    loop, passes = step.loop(), []
    for number in range(*lengths):
        with loop.passing(number) as outputs:
            rows = [
                step.evaluation.row(sequence, ~number if back else number, step.site, each.name, axis)
                for sequence, axis, back, each in zip(sequences, axes, backwards, body.input[held:], strict=True)
            ]
            outputs += step.run_graph(body, [*step.carried(state, body.input[:held]), *rows])
        state = outputs[:held]
        passes.append(outputs[held:])
    unset = [0] * (len(body.output) - held)
    layouts = zip(call.setting("scan_output_axes", unset), call.setting("scan_output_directions", unset), strict=True)
    stacks = [
        Stack([rows[n] for rows in passes][:: -1 if back else 1], _no_rows(body.output[held + n]), axis)
        for n, (axis, back) in enumerate(layouts)
    ]
    return loop.outputs([*state, *stacks], list(call.node.output))


def _insert(step: Step) -> list[Elements]:
    sequence, item, *position = step.call.operands
    items = list(unboxed(sequence))
    items.insert(position[0].values.item() if position else len(items), item)
    return step.holding(items)


def _erase(step: Step) -> list[Elements]:
    sequence, *position = step.call.operands
    items = list(unboxed(sequence))
    del items[position[0].values.item() if position else -1]
    return step.holding(items)


def _item(step: Step) -> list[Elements]:
    sequence, position = step.call.operands
    return step.passing_on([unboxed(sequence)[position.values.item()]], [sequence, position])


def _split(step: Step) -> list[Elements]:
    call = step.call
    data, *sizes = call.operands

    def parts(array: Any) -> Any:
        return call.kernels.run(call.node, [array, *(each.values for each in sizes)])[0]

    arrays = parts(data.values)
    labels = parts(data.taint.labels) if data.taint else []
    items = step.evaluation.computed(
        step.op,
        call.operands,
        arrays,
        step.site,
        lambda at, _: flow.moved(lambda _: labels[at], [data]),
        [None] * len(arrays),
    )
    return step.evaluation.computed("sequence_construct", items, [items], step.site, _whole, step.names)


def _concatenate(step: Step) -> list[Elements]:
    items, axis = unboxed(step.call.operands[0]), step.call.setting("axis")

    def joined(*arrays: Any) -> Any:
        return np.stack(arrays, axis) if step.call.setting("new_axis") else np.concatenate(arrays, axis)

    # The items are not named as operands: those from a loop would each bring their whole pass with them.
    bad = [Elements(item.values, item.shape, item.taint) for item in items if item.taint]
    return step.evaluation.computed(
        step.op,
        [*step.call.operands, *bad],
        [joined(*(item.values for item in items))],
        step.site,
        lambda *_: flow.moved(joined, items),
        step.names,
    )


def _map(step: Step) -> list[Elements]:
    body, operands = step.call.setting("body"), step.call.operands
    mapped = [
        step.run_graph(
            body, [each if each.shape or each.values.dtype != object else unboxed(each)[n] for each in operands]
        )
        for n in range(len(unboxed(operands[0])))
    ]
    sequences = [[outputs[n] for outputs in mapped] for n in range(len(body.output))]
    return step.evaluation.computed(step.op, operands, sequences, step.site, _whole, step.names)


def _counted(step: Step, answer: Any) -> list[Elements]:
    operands = step.call.operands
    return step.evaluation.computed(
        step.op, operands, [answer], step.site, lambda *_: flow.elementwise([], 0), step.names
    )


RUN_BY_US: dict[str, Callable[[Step], list[Elements]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceEmpty": lambda step: step.holding([]),
    "SequenceConstruct": lambda step: step.holding(step.call.operands),
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": _item,
    "SequenceLength": lambda step: _counted(step, np.int64(len(unboxed(step.call.operands[0])))),
    "SequenceMap": _map,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenate,
    # A classifier's scores, as a dictionary for each row.
    "ZipMap": lambda step: step.holding(step.call.operands),
    "Optional": lambda step: step.passing_on(step.call.operands, []) if step.call.operands else step.holding(None),
    "OptionalGetElement": lambda step: step.passing_on(step.call.operands, []),
    "OptionalHasElement": lambda step: _counted(step, any(unboxed(each) is not None for each in step.call.operands)),
}
