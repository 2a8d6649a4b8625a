"""Draws the runs that the fuzzer makes of a network: their sizes, magnitudes and values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from fuzz_graphs import Network, Shape, draw_network, to_onnx

Values = dict[str, np.ndarray]
_INTEGER_TYPES, _INTEGER_SHARE = ("i2", "i4", "i8"), 0.15  # Of the float networks.


class Case(NamedTuple):
    network: Network
    ranges: Values  # What it is quantized for: inputs of magnitude 1.
    model: onnx.ModelProto
    magnitudes: list[float]
    feeds: list[Values]
    in_float: list[Values]  # Every value of each run, without quantization.


def on_cpu(model: onnx.ModelProto, feeds: Sequence[Values]) -> list[list[np.ndarray]]:
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = ort.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in feeds]


def all_values(network: Network, inputs: Sequence[np.ndarray]) -> list[Values]:
    feeds = [{"x": x} for x in inputs]
    names = [node.output for node in network.nodes]
    results = on_cpu(to_onnx(network, exposes_all=True), feeds)
    return [x | dict(zip(names, y, strict=True)) for x, y in zip(feeds, results, strict=True)]


def normal(shapes: Sequence[Shape], rng: np.random.Generator) -> list[np.ndarray]:
    return [rng.standard_normal(shape).astype("f4") for shape in shapes]


def run_twice(network: Network, rng: np.random.Generator) -> tuple[Network, list[Values]]:
    return network, all_values(network, normal([network.shapes["x"]] * 2, rng))


def with_changing_sizes(network: Network, rng: np.random.Generator) -> tuple[Network, list[Values]]:
    """On the first drawn axes that three nodes or more can take. The other nodes are dropped."""
    first = np.array(network.shapes["x"])
    for is_changing in (*(rng.random((3, first.size)) < 0.4), np.arange(first.size) == 0):
        steps = [0, *rng.permutation([1, 2, 3, 4])]
        shapes = [
            tuple(first + step * is_changing * rng.integers(1, 3, first.size)) for step in steps
        ]
        declared = [
            None if changes else int(n) for n, changes in zip(first, is_changing, strict=True)
        ]
        for count in range(len(network.nodes), 2, -1) if is_changing.any() else ():
            cut = replace(network, nodes=network.nodes[:count], shapes={"x": declared})
            try:
                values = all_values(cut, normal(shapes, rng))
            except Exception:  # A constant or a Reshape fits only the first size.
                continue
            if all(array.size for run in values for array in run.values()):
                return replace(cut, shapes={x: open_shape(values, x) for x in values[0]}), values
    return run_twice(network, rng)


def open_shape(runs: Sequence[Values], name: str) -> list[int | None]:
    axes = zip(*(run[name].shape for run in runs), strict=True)
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]


def draw_magnitudes(rng: np.random.Generator, network: Network, sizes: int) -> list[float]:
    """Zeros, and then 1 among others. With three or more of those, they rise and fall.

    A run is most of the cost, so a network gets one for each size, or else as few as will do.
    """
    spans = [(-4, -1), (1, 4), (-2, 2)] if network.input_type == "f4" else [(0, 2), (3, 4), (1, 3)]
    if sizes <= len(spans):
        spans = spans[:2] if network.format == "float" else [(-4, 4)]
    while True:
        powers = rng.permutation([0, *(rng.integers(2 * a, 2 * b + 1) / 2 for a, b in spans)])
        if len(powers) < 3 or np.diff(powers).min() < 0 < np.diff(powers).max():
            return [0.0, *map(float, 10**powers)]


def scaled(x: np.ndarray, magnitude: float, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return x * np.float32(magnitude) + np.float32(0)  # The sum turns -0 into 0.
    return np.rint(x * magnitude).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def make_case(seed: int, number: int, kept: Sequence[int] | None = None) -> Case:
    """`kept` has the positions of the nodes, while shrinking."""
    rng = np.random.default_rng([seed, number])
    network = draw_network(rng)
    network, usual = (with_changing_sizes if network.is_symbolic else run_twice)(network, rng)
    ranges = {name: np.concatenate([run[name].ravel() for run in usual]) for name in usual[0]}
    if network.format == "float" and rng.random() < _INTEGER_SHARE:
        network = replace(network, input_type=str(rng.choice(_INTEGER_TYPES)))
    dtype = np.dtype(network.input_type)
    magnitudes, units = draw_magnitudes(rng, network, len(usual)), [run["x"] for run in usual]
    if len(units) < len(magnitudes):
        units = normal([units[0].shape] * len(magnitudes), rng)
        units[magnitudes.index(1)] = usual[1]["x"]
    inputs = [scaled(x, magnitude, dtype) for x, magnitude in zip(units, magnitudes, strict=True)]
    # A quantized network saturates its input, so its float form must, to say anything of noise.
    low, high = min(ranges["x"].min(), 0), max(ranges["x"].max(), 0)
    seen = inputs if network.format == "float" else [x.clip(low, high) for x in inputs]
    values = [run | {"x": x} for run, x in zip(all_values(network, seen), inputs, strict=True)]
    if kept is not None:
        network = replace(network, nodes=tuple(network.nodes[index] for index in kept))
    feeds = [{name: run[name] for name in network.inputs} for run in values]
    return Case(network, ranges, to_onnx(network, ranges), magnitudes, feeds, values)
