"""Marks the images between convolutions to be stored with their channels last.

A convolution then reads its input where it lies and its weights from a packed copy, and a dot
instruction finds the channels of a pixel side by side. Shapes and values stay as they are.
"""

from __future__ import annotations

from tinycore_onnx.graph import Graph, Node

_CONVOLUTIONS = {"Conv", "tinycore.ByteConv"}
_WINDOWS = _CONVOLUTIONS | {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_GATHERS = {"Concat", "Resize", "Upsample", "Pad"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Sum", "Clip", "Cast", "Identity", "Dropout", "Erf"}
_ELEMENTWISE |= {"Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Tanh", "Softplus", "Mish", "Swish"}
_ELEMENTWISE |= {"Sigmoid", "HardSigmoid", "HardSwish", "BatchNormalization"}
_ELEMENTWISE |= {"QuantizeLinear", "DequantizeLinear"}


def _to_store(graph: Graph) -> set[str]:
    images: set[str] = set()  # what comes from a convolution with its axes in place
    windows: dict[str, Node] = {}  # for each image, the window whose kernel could also compute it
    stored: set[str] = set()
    for node in graph.nodes:
        read = [name for name in node.inputs if name in images]
        if node.kind in _WINDOWS:
            stored.update(name for name in node.inputs[:1] if name in images)
            if read or node.kind in _CONVOLUTIONS:
                images.add(node.outputs[0])
                windows[node.outputs[0]] = node
        elif read and node.kind in _GATHERS | _ELEMENTWISE:
            images.add(node.outputs[0])
            pending = [name for name in read if name in windows and name not in stored]
            if pending and node.kind in _ELEMENTWISE:  # a kernel holds only one window
                windows[node.outputs[0]] = own = windows[pending[0]]
                pending = [name for name in pending if windows[name] is not own]
            stored.update(pending)
    return stored


def put_channels_last(graph: Graph) -> None:
    stored, nodes = _to_store(graph), []
    for node in graph.nodes:
        nodes.append(node)
        if node.outputs and (name := node.outputs[0]) in stored:
            node.outputs[0] = f"{name} before it is stored"
            nodes.append(Node("tinycore.ChannelsLast", node.outputs[:1], [name]))
    graph.nodes = nodes
