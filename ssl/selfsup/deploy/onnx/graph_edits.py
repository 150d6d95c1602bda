"""Reading and tidying the nodes of an ONNX graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def reads(node: Any) -> list[str]:
    """The tensors that `node` uses, including those that its branches take from outside."""
    branches = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    inner = [name for graph in branches for child in graph.node for name in reads(child)]
    return [*node.input, *inner, *(value.name for graph in branches for value in graph.output)]


def prune(graph: Any, outputs: Iterable[str]) -> None:
    """Keep only `outputs`, and the nodes and weights that they depend on.

    ONNX's own extractor misses the tensors that a branch takes from the graph around it.
    """
    needed = set(outputs)
    _remove(graph.output, {value.name for value in graph.output} - needed)
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(name for name in reads(graph.node[index]) if name)
        else:
            del graph.node[index]
    unused = {tensor.name for tensor in graph.initializer} - needed
    _remove(graph.initializer, unused)
    _remove(graph.input, unused)  # old files list weights as inputs too


def _remove(field: Any, names: set[str]) -> None:
    for index in reversed(range(len(field))):
        if field[index].name in names:
            del field[index]


def unalias_weights(graph: Any) -> None:
    """Give equal weights a tensor each. The exporter links them by Identity nodes, which hide
    them from quantisation."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Identity" and node.input[0] in weights:
            copy = graph.initializer.add()
            copy.CopyFrom(weights[node.input[0]])
            copy.name = node.output[0]
            del graph.node[index]


def weighted_layers(graph: Any) -> set[int]:
    """The positions of the convolutions and linear layers that the pixels pass through."""
    weights = {tensor.name for tensor in graph.initializer if tensor.data_type == tensor.FLOAT}
    live, layers = {value.name for value in graph.input} - weights, set()
    for index, node in enumerate(graph.node):
        if node.op_type != "Shape" and live.intersection(reads(node)):
            live.update(node.output)
            if node.op_type in _LAYERS and node.input[1] in weights:
                layers.add(index)
    return layers


def last_layers(graph: Any, outputs: Iterable[str]) -> set[int]:
    """The layers whose values reach one of `outputs`, or a ranking, through no other layer."""
    layers, last, exposed = weighted_layers(graph), set(), set(outputs)
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        ranks = node.op_type in ("TopK", "NonMaxSuppression")
        if node.op_type == "Shape" or not (ranks or exposed.intersection(node.output)):
            continue
        if index in layers:
            last.add(index)
        else:
            exposed.update(node.input)
    return last
