"""The small models that the benchmarks make for themselves."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 8


def pairs(folder: Path, count: int) -> Path:
    """Add and Relu on 8 floats, between each of `count` inputs and its output."""
    nodes = []
    for i in range(count):
        nodes.append(helper.make_node("Add", [f"x{i}", "c"], [f"t{i}"]))
        nodes.append(helper.make_node("Relu", [f"t{i}"], [f"y{i}"]))
    return save(folder / f"pairs{count}.onnx", nodes, count, ["c"])


def chain(folder: Path, length: int) -> Path:
    """Add and Sigmoid in turn, each Add with a constant of its own."""
    names = ["x0", *(f"t{i}" for i in range(1, length)), "y0"]
    nodes = [
        helper.make_node("Sigmoid", [names[i]], [names[i + 1]])
        if i % 2
        else helper.make_node("Add", [names[i], f"c{i}"], [names[i + 1]])
        for i in range(length)
    ]
    return save(folder / f"chain{length}.onnx", nodes, 1, [f"c{i}" for i in range(0, length, 2)])


def save(path: Path, nodes: Sequence[onnx.NodeProto], ports: int, constants: Sequence[str]) -> Path:
    generator = np.random.default_rng(0)

    def draw() -> np.ndarray:
        return generator.standard_normal((1, WIDTH), np.float32)

    inputs, outputs = (
        [
            helper.make_tensor_value_info(f"{side}{i}", onnx.TensorProto.FLOAT, (1, WIDTH))
            for i in range(ports)
        ]
        for side in "xy"
    )
    weights = [numpy_helper.from_array(draw(), name) for name in constants]
    graph = helper.make_graph(nodes, path.stem, inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    np.savez(path.with_suffix(".inputs.npz"), **{info.name: draw() for info in inputs})
    return path
