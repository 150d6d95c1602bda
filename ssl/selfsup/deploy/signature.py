"""Reading an ONNX file and its ports."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.deploy import libraries
from selfsup.errors import SelfsupError
from selfsup.tasks.ports import Port, Signature

METADATA_KEY = "selfsup"
_QUANTISED = {"DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"}


def load_graph(path: Path, weights: bool = True) -> Any:
    """The ONNX model in `path`. Without `weights`, those kept in other files are not read."""
    onnx = libraries.onnx()
    from google.protobuf.message import DecodeError

    if not path.is_file():
        raise SelfsupError(f"No such file: {path}")
    try:
        model = onnx.load(str(path), format="protobuf", load_external_data=weights)
    except (OSError, onnx.checker.ValidationError) as error:
        raise SelfsupError(f"Cannot read {path}: {error}") from error
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise SelfsupError(f"{path} is damaged or is not an ONNX model. Export it again.")
    return model


def read_signature(path: Path) -> Signature:
    model = load_graph(path, weights=False)
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    text = {entry.key: entry.value for entry in model.metadata_props}.get(METADATA_KEY)
    try:
        embedded = json.loads(text) if text else None
    except ValueError:
        raise SelfsupError(f"The description in {path} is damaged. Export it again.") from None
    return Signature(
        tuple(_port(value) for value in graph.input if value.name not in constants),
        tuple(_port(value) for value in graph.output),
        _stored_precision(graph),
        embedded,
    )


def _port(value: Any) -> Port:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    if not tensor.elem_type:  # a sequence or a map
        return Port(value.name, shape, "object")
    dtype = libraries.onnx().helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Port(value.name, shape, np.dtype(dtype).name)


def _stored_precision(graph: Any) -> str:
    if any(node.op_type in _QUANTISED for node in graph.node):
        return "int8"
    half = libraries.onnx().TensorProto.FLOAT16
    return "fp16" if any(tensor.data_type == half for tensor in graph.initializer) else "fp32"
