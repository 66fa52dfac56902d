"""The values that a model file holds."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from nandebug.graph.node import Source
from nandebug.graph.values import Array
from nandebug.recording.evaluation import source_of_literal
from nandebug.recording.scan import scan

Stored = onnx.TensorProto | onnx.SparseTensorProto
_LITERALS = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def array_of(tensor: Stored, folder: str) -> Array:
    """onnx refuses external data that lies outside the model's folder."""
    if isinstance(tensor, onnx.TensorProto):
        return numpy_helper.to_array(tensor, folder)
    values, indices = array_of(tensor.values, folder), array_of(tensor.indices, folder)
    dense = np.zeros(tensor.dims, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def constant_of(node: onnx.NodeProto, folder: str) -> Array:
    (attribute,) = node.attribute
    value: Any = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, Stored):
        return array_of(value, folder)
    array = np.array(value, _LITERALS[attribute.name.removesuffix("s")])
    return np.strings.decode(array.astype(bytes)).astype(object) if array.dtype == object else array


def source_of_initializer(array: Array) -> Source:
    """Only a -Inf mask is taken as meant. A lone +Inf is more often a weight that did not fit in float16."""
    is_mask = scan(array) is None and source_of_literal(array) == "constant" and np.all(array < math.inf)
    return "constant" if is_mask else "input"
