"""fp16 and int8 copies of an fp32 graph. Inputs, outputs, decoding and NMS stay in fp32."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from selfsup.deploy import libraries
from selfsup.deploy.onnx import graph_edits
from selfsup.deploy.onnx.rounding import round_balanced

# Operators that take on the precision of what feeds them, and how many of their inputs are
# values. Normalisation and reductions are missing on purpose: their sums overflow fp16.
_FOLLOW_FP16 = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "MatMul", "Concat", "Clip"), None),
    **dict.fromkeys(("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Erf", "Gelu"), 1),
    **dict.fromkeys(("MaxPool", "Resize", "Reshape", "Transpose", "Flatten", "Split"), 1),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Slice"), 1),
}
_FOLLOW_INT8 = ("Add", "Relu", "MaxPool")
_FP16_MAX = 65504.0
# An x86 CPU without VNNI adds two products in 16 bits, which 255 x 127 x 2 overflows.
_INT8_WEIGHT_MAX = 64


def to_fp16(model: Any, exact_outputs: Iterable[str]) -> None:
    """Convert `model` in place. The last layers before `exact_outputs` are left as they are.

    ONNX Runtime's converter rounds to fp16 between fp32 nodes too, which would move boxes.
    """
    onnx, graph = libraries.onnx(), model.graph
    graph_edits.unalias_weights(graph)
    layers = graph_edits.weighted_layers(graph)
    lowered = layers - graph_edits.last_layers(graph, exact_outputs)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    halves: dict[str, str] = {}  # the name of each tensor's fp16 version
    computed: set[str] = set()  # those that are computed in fp16
    nodes = []

    def cast(source: str, target: str, to: int) -> None:
        nodes.append(onnx.helper.make_node("Cast", [source], [target], f"{target}/Cast", to=to))

    def in_fp16(name: str) -> str:
        if name and name not in halves:
            halves[name] = f"{name}/fp16"
            if name in weights:
                values = onnx.numpy_helper.to_array(weights[name]).clip(-_FP16_MAX, _FP16_MAX)
                half = np.asarray(values, np.float16)
                graph.initializer.append(onnx.numpy_helper.from_array(half, halves[name]))
            else:
                cast(name, halves[name], onnx.TensorProto.FLOAT16)
        return halves.get(name, name)

    for index, node in enumerate(graph.node):
        values = list(node.input)[: _FOLLOW_FP16.get(node.op_type)]
        follows = node.op_type in _FOLLOW_FP16 and index not in layers
        if not (index in lowered or (follows and computed.intersection(values))):
            nodes.append(node)
            continue
        node.input[: len(values)] = [in_fp16(name) for name in values]
        nodes.append(node)
        for slot, name in enumerate(node.output[: None if node.op_type == "Split" else 1]):
            node.output[slot] = halves[name] = f"{name}/fp16"
            computed.add(name)
            cast(halves[name], name, onnx.TensorProto.FLOAT)  # pruned below where nothing needs it
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph_edits.prune(graph, [value.name for value in graph.output])


def to_int8(
    model: Any,
    exact_outputs: Iterable[str],
    batches: Iterable[dict[str, np.ndarray]],
    folder: Path,
    symmetric: bool = False,
) -> Any:
    """A copy with int8 weights for each channel, and activation ranges taken from `batches`.

    The last layers before `exact_outputs` stay in fp32: 256 levels are too few to rank scores
    or to place boxes. `folder` takes scratch files.
    """
    onnx, graph = libraries.onnx(), model.graph
    libraries.onnxruntime()
    from onnxruntime import quantization

    graph_edits.unalias_weights(graph)
    lowered = graph_edits.weighted_layers(graph) - graph_edits.last_layers(graph, exact_outputs)
    lowered -= _patch_embeddings(graph)
    quantised: set[str] = set()
    chosen = []
    for index, node in enumerate(graph.node):
        follows = node.op_type in _FOLLOW_INT8 and quantised.issuperset(node.input)
        if index in lowered or follows:
            node.name = f"{index}:{node.name}"  # the quantiser tells nodes apart by name
            chosen.append(node)
            # A transformer's residual stream has outliers that no int8 range holds.
            if node.op_type != "MatMul":
                quantised.update(node.output)
    feeds = iter(batches)
    source, target = folder / "calibrating.onnx", folder / "int8.onnx"
    onnx.save(model, source)
    types = quantization.QuantType
    with _without_root_logging():
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=sorted({node.op_type for node in chosen}),
            nodes_to_quantize=[node.name for node in chosen],
            per_channel=True,
            reduce_range=True,  # to _INT8_WEIGHT_MAX
            activation_type=types.QInt8 if symmetric else types.QUInt8,
            weight_type=types.QInt8,
            extra_options={
                "ActivationSymmetric": symmetric,
                "QuantizeBias": not symmetric,
                "OpTypesToExcludeOutputQuantization": ["MatMul"],
            },
        )
    result = onnx.load(target)
    _rebalance_weights(result.graph, graph, lowered)
    return result


def _rebalance_weights(quantised: Any, original: Any, layers: set[int]) -> None:
    """Keep the quantiser's scales for the weights of `layers`, but round them more exactly."""
    arrays = libraries.onnx().numpy_helper
    stored = {tensor.name: tensor for tensor in (*original.initializer, *quantised.initializer)}
    by_name = {node.name: node for node in quantised.node}
    producers = {node.output[0]: node for node in quantised.node}
    for layer in (original.node[index] for index in layers):
        producer = producers.get(by_name[layer.name].input[1])
        if producer is None or layer.op_type == "ConvTranspose":  # its kernels span several outputs
            continue
        levels, scale = (stored[name] for name in producer.input[:2])
        axis = next((field.i for field in producer.attribute if field.name == "axis"), 1)
        weights = np.moveaxis(arrays.to_array(stored[layer.input[1]]), axis, 0)
        steps = arrays.to_array(scale).reshape(-1, *[1] * (weights.ndim - 1))
        rounded = round_balanced(np.clip(weights / steps, -_INT8_WEIGHT_MAX, _INT8_WEIGHT_MAX))
        values = np.moveaxis(rounded, 0, axis).astype(np.int8)
        levels.CopyFrom(arrays.from_array(values, levels.name))


def _patch_embeddings(graph: Any) -> set[int]:
    """Convolutions whose maps are transposed into tokens, such as a ViT's patch embedding.

    They are cheap, and OpenVINO (seen in 2026.5) gives wrong values after a quantised one.
    """
    transposed: set[str] = set()
    found = set()
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        feeds = not transposed.isdisjoint(node.output)
        if node.op_type == "Transpose" or (feeds and node.op_type in ("Reshape", "Flatten")):
            transposed.add(node.input[0])
        elif feeds and node.op_type == "Conv":
            found.add(index)
    return found


@contextlib.contextmanager
def _without_root_logging() -> Iterator[None]:
    """The quantiser gives advice through the root logger, and configures it by doing so."""
    root, handler = logging.getLogger(), logging.NullHandler()
    level = root.level
    root.addHandler(handler)
    root.setLevel(logging.ERROR)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
