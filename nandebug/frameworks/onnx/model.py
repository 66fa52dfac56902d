"""From a model file and its inputs to a graph."""

from collections import ChainMap
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from nandebug.frameworks.onnx import ModelError, inputs, kernels, weights
from nandebug.frameworks.onnx.interpreter import Interpreter
from nandebug.graph import Graph
from nandebug.graph.values import Array
from nandebug.recording.evaluation import Evaluation, Stopped, node_of, unboxed
from nandebug.recording.flow import Elements
from nandebug.recording.scan import scan

MAX_WHOLE_BYTES = 1 << 30
_ROUNDED = (
    "your own runtime. float16 was rounded after each node, as on a GPU; onnxruntime's CPU provider keeps float32 "
    "between nodes, and may not show this"
)


def graph_of_model(path: Path, inputs_file: Path | None, keep_values: bool) -> Graph:
    model = _load(path)
    wanted = inputs.wanted_by(model.graph, str(path))
    given = inputs.read(inputs_file, wanted) if inputs_file else inputs.seeded(wanted)
    evaluation = Evaluation(keep_values)
    interpreter, unchecked = Interpreter(model, path, evaluation), evaluation.log.unchecked
    if given and not inputs_file:
        unchecked[f"real inputs, which --inputs gives. Seeded test values stood in: {inputs.described(given)}"] = False
    scope = {name: evaluation.input(array, interpreter.site(f"input {name}"), name) for name, array in given.items()}
    try:
        outputs = interpreter.run(model.graph, ChainMap(scope))
    except Stopped as stopped:
        if stopped.blamed:
            return evaluation.cut_short(stopped)
        advice = inputs.listed(wanted) if inputs_file else "Give real inputs with --inputs"
        raise ModelError(f"{path}: {stopped}. It was given {inputs.described(given) or 'nothing'}. {advice}") from None
    results = [item for output in outputs for item in _tensors(output)]
    for result in results:
        evaluation.result(result)
    made = [origin for result in results for origin in node_of(result).origins if origin.source == "computed"]
    if any((origin.inf or origin).node.number_type is np.float16 for origin in made):
        unchecked[_ROUNDED] = False
    names = [each.name for each in model.graph.output]
    size = sum(map(weights.size_of, model.graph.initializer))
    del model, interpreter  # with their weights, before onnxruntime reads them again
    if any(node_of(each).origins for each in results):
        return evaluation.graph()
    if size > MAX_WHOLE_BYTES:
        unchecked["the model as onnxruntime optimises it, which would hold all its weights in memory at once"] = False
    elif bad := _spoiled_when_optimised(path, given, names):
        unchecked[
            f"what makes a NaN or Inf in {bad} when onnxruntime optimises the model, as it does by default. "
            "Node by node there is none. Have it save the model to optimized_model_filepath, and run that"
        ] = True
    return evaluation.graph()


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise ModelError(f"{path} is not an ONNX model, or is cut short") from error
    if not model.graph.output:
        raise ModelError(f"{path} is not an ONNX model: it has no graph with outputs")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _tensors(output: Elements) -> list[Elements]:
    content = unboxed(output)
    if not isinstance(content, list):
        return [output]
    for position, item in enumerate(content):
        node_of(item).name = node_of(item).name or f"{node_of(output).name}[{position}]"
    return content


def _spoiled_when_optimised(path: Path, given: dict[str, Array], names: list[str]) -> str:
    """Fusing nodes can change the order of the arithmetic."""
    try:
        outputs = kernels.session(str(path), optimised=True).run(names, given)
    except Exception:  # such a model is not run whole on the CPU, so there is nothing to compare
        return ""
    arrays = {name: output for name, output in zip(names, outputs, strict=True) if isinstance(output, np.ndarray)}
    return ", ".join(f"`{name}`" for name, array in arrays.items() if scan(array) is None)
