"""Reading and tidying the nodes of an ONNX graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def replace(field: Any, items: Iterable[Any]) -> None:
    """Set a repeated protobuf field to `items`, which may be its own members."""
    copies = []
    for item in items:
        copies.append(type(item)())
        copies[-1].CopyFrom(item)
    del field[:]
    field.extend(copies)


def reads(node: Any) -> list[str]:
    """The tensors that `node` uses, including those that its branches take from outside."""
    branches = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    inner = [name for graph in branches for child in graph.node for name in reads(child)]
    return [*node.input, *inner, *(value.name for graph in branches for value in graph.output)]


def prune(graph: Any) -> None:
    """Remove the nodes and weights that no output depends on."""
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(name for name in reads(graph.node[index]) if name)
        else:
            del graph.node[index]
    unused = {tensor.name for tensor in graph.initializer} - needed
    for field in (graph.initializer, graph.input):  # old files list weights as inputs too
        for index in reversed(range(len(field))):
            if field[index].name in unused:
                del field[index]


def keep_outputs(graph: Any, names: Iterable[str]) -> None:
    wanted = set(names)
    replace(graph.output, [value for value in graph.output if value.name in wanted])
    prune(graph)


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
