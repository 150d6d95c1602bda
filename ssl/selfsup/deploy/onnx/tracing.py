"""From a torch module to an ONNX graph with named, fully described outputs."""

from __future__ import annotations

import io
import warnings
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from selfsup.deploy import libraries
from selfsup.deploy.runtimes.base import brief
from selfsup.errors import SelfsupError
from selfsup.tasks.graph import Graph
from selfsup.tasks.ports import INPUT

_LARGEST_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes


def trace(
    graph: Graph,
    example: Tensor,
    *,
    dynamic_batch: bool,
    dynamic_size: bool,
    fuse: bool,
    opset: int,
) -> Any:
    onnx = libraries.onnx()
    if sum(4 * parameter.numel() for parameter in graph.parameters()) > _LARGEST_BYTES:
        raise SelfsupError("This model is too large for one ONNX file, which holds 2 GB.")
    with torch.no_grad():
        shapes = {name: values.shape for name, values in graph.outputs(example).items()}
    axes: dict[str, dict[int, str]] = {}
    for name in (INPUT, *shapes):
        axes[name] = {0: "batch"} if dynamic_batch else {}
        if dynamic_size and name == INPUT:
            axes[name] |= {2: "height", 3: "width"}
        elif dynamic_size:
            axes[name] |= {axis: f"{name}_{axis}" for axis in graph.size_axes(name)}
    modes, file = torch.onnx.TrainingMode, io.BytesIO()
    # The tracer warns about every size that it meets. The self-check shows whether one mattered.
    # When the exporter fails, it prints the whole graph, verbose or not.
    no_dump = mock.patch.object(torch._C, "_jit_onnx_log", lambda *parts: None, create=True)
    with torch.no_grad(), no_dump, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                graph,
                (example,),
                file,  # type: ignore[arg-type]
                input_names=[INPUT],
                output_names=list(shapes),
                dynamic_axes=axes,
                opset_version=opset,
                training=modes.EVAL if fuse else modes.PRESERVE,  # EVAL folds BatchNorm itself
                autograd_inlining=False,
                dynamo=False,  # the newer exporter cannot trace torchvision's detection operators
            )
        except (RuntimeError, TypeError, ValueError) as error:
            raise SelfsupError(f"torch cannot export this model to ONNX: {brief(error)}") from error
    model = onnx.load_from_string(file.getvalue())
    for value in model.graph.output:  # the exporter leaves even constant dimensions unknown
        dims = value.type.tensor_type.shape.dim
        del dims[:]
        for axis, length in enumerate(shapes[value.name]):
            if axis in axes[value.name]:
                dims.add().dim_param = axes[value.name][axis]
            else:
                dims.add().dim_value = length
    return model
