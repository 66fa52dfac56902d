"""Running one node by itself.

onnxruntime's CPU provider keeps float16 values in float32 from one node to the next. A node that is run alone has to
give float16 back, so it overflows where it would on a GPU.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

from nandebug.graph.values import Array

_QUIET = 4  # onnxruntime logs an error as well as raising it


class NodeFailed(ValueError):
    pass


def session(model: bytes | str, *, optimised: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _QUIET
    options.enable_cpu_mem_arena = False
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1  # or each of a thousand sessions would keep a pool of threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _type_of(value: Array, ranked: bool) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim if ranked else None
    )


class Kernels:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._opsets = list(model.opset_import)
        self._ir_version = model.ir_version
        self._runners: dict[bytes, Any] = {}

    def run(self, node: onnx.NodeProto, values: Sequence[Array]) -> list[Any]:
        """`values` has an array for each input that is not left out."""
        names = (f"in{number}" for number in range(len(values)))
        alone = helper.make_node(
            node.op_type,
            [name and next(names) for name in node.input],
            [name and f"out{number}" for number, name in enumerate(node.output)],
            domain=node.domain,
        )
        alone.attribute.extend(node.attribute)
        feeds = dict(zip(filter(None, alone.input), values, strict=True))
        # With ranks and no sizes, onnx's shape inference refuses a valid Resize. With neither, a LinearAttention.
        ranked = node.op_type == "LinearAttention"
        inputs = [helper.make_value_info(name, _type_of(value, ranked)) for name, value in feeds.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in alone.output if name]
        graph = helper.make_graph([alone], "node", inputs, outputs)
        key = graph.SerializeToString()
        try:
            if key not in self._runners:
                self._runners[key] = self._runner(graph, values)
            with np.errstate(all="ignore"):
                return list(self._runners[key].run(None, feeds))
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise NodeFailed(str(error).rpartition("Status Message: ")[2]) from error

    def _runner(self, graph: onnx.GraphProto, values: Sequence[Array]) -> Any:
        """onnx's reference code runs what only a GPU has a kernel for, and the types that NumPy itself lacks."""
        model = helper.make_model(graph, opset_imports=self._opsets, ir_version=self._ir_version)
        casts = [helper.tensor_dtype_to_np_dtype(each.i) for each in graph.node[0].attribute if each.name == "to"]
        if any(dtype.isbuiltin == 2 for dtype in (*casts, *(array.dtype for array in values))):
            return ReferenceEvaluator(model)
        try:
            return session(model.SerializeToString(), optimised=False)
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            return ReferenceEvaluator(model)
