"""Draws small networks at random, and writes them as ONNX models in float or in QDQ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Shape = tuple[int, ...]
FORMATS = ("float", "u8", "u16")
# Sizes about HTP's tiles and at its thresholds, and those of real networks.
_SIDES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 14, 16, 17, 24, 28, 32, 56, 64, 112, 224)
_CHANNELS = (1, 2, 3, 4, 8, 16, 24, 31, 32, 33, 48, 64, 96, 128, 257, 320, 384, 768)
_LENGTHS = (*_SIDES, 77, 128, 197, 500, 1024, 1500, 16_000, 64_000, 128_000)
# The most elements of a tensor, and how often each is drawn. The emulator is slow on large ones.
_BUDGETS, _BUDGET_ODDS = (600, 4_000, 30_000, 300_000), (0.5, 0.4, 0.095, 0.005)
_TERMS_PER_ELEMENT = 300  # Bounds the work of a convolution or a MatMul, by the budget.
_KEEP_THE_ENCODING = ("Reshape", "Transpose", "Slice", "Gather", "Tile", "MaxPool", "DepthToSpace")


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[str | np.ndarray, ...]  # Names, and constants.
    output: str
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Network:
    """A value that no node makes is an input, and one that no node reads is an output."""

    nodes: tuple[Node, ...]
    shapes: Mapping[str, Sequence[int | None]]  # None is a size that is left open.
    format: str
    per_channel: bool
    is_symbolic: bool  # Its sizes are left open. Any batch will do, and perhaps other sizes too.
    input_type: str = "f4"  # That of `x`. Integers are cast to float first.

    @property
    def inputs(self) -> list[str]:
        made = {node.output for node in self.nodes}
        return [name for name in self._read if name not in made]

    @property
    def outputs(self) -> list[str]:
        return [node.output for node in self.nodes if node.output not in self._read]

    @property
    def _read(self) -> dict[str, None]:
        return dict.fromkeys(x for node in self.nodes for x in node.inputs if isinstance(x, str))


def draw_network(rng: np.random.Generator) -> Network:
    drawer = _Drawer(rng)
    wanted = int(3 + 28 * rng.random() ** 2)
    while len(drawer.nodes) < wanted:
        drawer.grow()
    kind, per_channel = str(rng.choice(FORMATS)), bool(rng.random() < 0.5)
    return Network(tuple(drawer.nodes[:30]), drawer.shapes, kind, per_channel, drawer.is_symbolic)


class _Drawer:
    """Each method that is named in `_ODDS` adds nodes after `x`, or none if they do not fit."""

    _ODDS: Mapping[str, float] = {
        "conv": 5, "transposed_conv": 1, "linear": 4, "attention": 1, "pool": 2, "resize": 1,
        "norm": 3, "rms_norm": 1, "softmax": 1, "activation": 5, "swish": 1, "binary": 4,
        "reduce": 1, "transpose": 3, "reshape": 3, "slice": 2, "pad": 2, "concat": 2, "gather": 1,
        "tile": 1, "argmax": 0.3,
    }  # fmt: skip

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.nodes = rng, list[Node]()
        self.budget, self.is_symbolic = rng.choice(_BUDGETS, p=_BUDGET_ODDS), rng.random() < 0.2
        sizes = [(_CHANNELS,), (_CHANNELS, _LENGTHS), (_LENGTHS, _CHANNELS)]
        sizes += [(_CHANNELS, _SIDES, _SIDES)] * 3
        while True:
            shape = (self.pick((1, 1, 1, 2, 3)), *map(self.pick, self.pick(sizes)))
            if self.budget / 16 <= prod(shape) <= self.budget:
                break
        self.shapes: dict[str, Shape] = {"x": shape}
        self.floats = ["x"]

    def pick(self, choices: Sequence[Any]) -> Any:
        return choices[self.rng.integers(len(choices))]

    def axis(self, shape: Shape) -> int:
        return int(self.rng.integers(1 if self.is_symbolic else 0, len(shape)))

    def normal(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> np.ndarray:
        return np.asarray(self.rng.standard_normal(shape) * scale + mean, np.float32)

    def grow(self) -> None:
        odds = np.array(list(self._ODDS.values()))
        method = getattr(self, self.rng.choice(list(self._ODDS), p=odds / odds.sum()))
        x = self.floats[-1] if self.rng.random() < 0.85 else self.pick(self.floats)
        nodes, floats = len(self.nodes), len(self.floats)
        method(x, self.shapes[x])
        sizes = [self.shapes[node.output] for node in self.nodes[nodes:]]
        if any(min(shape) < 1 or prod(shape) > 2 * self.budget for shape in sizes):
            del self.nodes[nodes:], self.floats[floats:]

    def add(self, op: str, shape: Sequence[int], *inputs: Any, **attributes: Any) -> str:
        name = f"{op}_{len(self.nodes)}"
        operands = tuple(x if isinstance(x, str) else np.asarray(x) for x in inputs)
        self.nodes.append(Node(op, operands, name, attributes))
        self.shapes[name] = tuple(map(int, shape))
        self.floats += [] if op == "ArgMax" else [name]
        return name

    def conv(self, x: str, shape: Shape) -> None:
        batch, channels, *sides = shape
        side, stride = self.pick((1, 1, 2, 3, 3, 3, 5, 7, 10)), self.pick((1, 1, 1, 2, 2, 5))
        gap = self.pick((1, 1, 1, 2, 3)) if stride == 1 else 1
        reach = (side - 1) * gap
        pads = self.pick([(0, 0), (reach // 2, reach - reach // 2), (reach, 0)])
        group = self.pick((1, 1, 1, channels, 2 - channels % 2))
        filters = channels if group == channels else group * self.pick(_CHANNELS)
        new = [(size + sum(pads) - reach - 1) // stride + 1 for size in sides]
        kernel = (filters, channels // group, *[side] * len(sides))
        if not sides or batch * prod(new) * prod(kernel) > _TERMS_PER_ELEMENT * self.budget:
            return
        w, count = self.normal(*kernel, scale=prod(kernel[1:]) ** -0.5), len(sides)
        self.add(
            "Conv", (batch, filters, *new), x, w, self.normal(filters, scale=0.3), group=group,
            strides=[stride] * count, dilations=[gap] * count,
            pads=[pads[0]] * count + [pads[1]] * count,
        )  # fmt: skip

    def transposed_conv(self, x: str, shape: Shape) -> None:
        batch, channels, *sides = shape
        side, stride, pad = self.pick([(2, 2, 0), (4, 2, 1), (3, 1, 1), (8, 4, 2), (3, 2, 0)])
        filters, count = self.pick(_CHANNELS[:12]), len(sides)
        if sides and prod(shape) * filters * side**count <= _TERMS_PER_ELEMENT * self.budget:
            w = self.normal(channels, filters, *[side] * count, scale=channels**-0.5)
            new = batch, filters, *((size - 1) * stride + side - 2 * pad for size in sides)
            self.add("ConvTranspose", new, x, w, strides=[stride] * count, pads=[pad] * 2 * count)

    def linear(self, x: str, shape: Shape) -> None:
        new = *shape[:-1], self.pick(_CHANNELS)
        if prod(shape) * new[-1] <= _TERMS_PER_ELEMENT * self.budget:
            y = self.add("MatMul", new, x, self.normal(shape[-1], new[-1], scale=shape[-1] ** -0.5))
            if self.rng.random() < 0.5:
                self.add("Add", new, y, self.normal(new[-1], scale=0.3))

    def attention(self, x: str, shape: Shape) -> None:
        if len(shape) < 3 or prod(shape) * shape[-2] > _TERMS_PER_ELEMENT * self.budget:
            return
        *outer, rows, width = shape
        perm, square = [*range(len(outer)), len(outer) + 1, len(outer)], (*outer, rows, rows)
        scores = self.add(
            "MatMul", square, x, self.add("Transpose", (*outer, width, rows), x, perm=perm)
        )
        scores = self.add("Mul", square, scores, np.float32(1 / width))
        self.add("MatMul", shape, self.add("Softmax", square, scores), x)

    def pool(self, x: str, shape: Shape) -> None:
        side, stride, pad = self.pick([(2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2), (7, 3, 0)])
        count, new = len(shape) - 2, [(size + 2 * pad - side) // stride + 1 for size in shape[2:]]
        if count and self.rng.random() < 0.2:
            self.add("GlobalAveragePool", (*shape[:2], *[1] * count), x)
        elif count and min(shape[2:]) + 2 * pad >= side:
            self.add(
                self.pick(("MaxPool", "AveragePool")), (*shape[:2], *new), x,
                kernel_shape=[side] * count, strides=[stride] * count, pads=[pad] * 2 * count,
            )  # fmt: skip

    def resize(self, x: str, shape: Shape) -> None:
        if len(shape) == 4:
            new, mode = (*shape[:2], 2 * shape[2], 2 * shape[3]), self.pick(("nearest", "linear"))
            self.add("Resize", new, x, np.zeros(0, "f4"), np.float32([1, 1, 2, 2]), mode=mode)

    def norm(self, x: str, shape: Shape) -> None:
        op = self.pick(("LayerNormalization", "BatchNormalization", "InstanceNormalization"))
        size = shape[-1] if op == "LayerNormalization" else shape[1]
        parameters = [self.normal(size, scale=0.2, mean=1), self.normal(size, scale=0.3)]
        if op == "BatchNormalization":
            parameters += [self.normal(size, scale=0.3), 1 + np.abs(self.normal(size))]
        if {"L": shape[-1], "B": 3, "I": prod(shape[2:])}[op[0]] > 2:
            self.add(op, shape, x, *parameters)

    def rms_norm(self, x: str, shape: Shape) -> None:
        column = *shape[:-1], 1
        mean = self.add("ReduceMean", column, self.add("Mul", shape, x, x), [-1])
        root = self.add("Sqrt", column, self.add("Add", column, mean, np.float32(0.01)))
        self.add("Mul", shape, self.add("Div", shape, x, root), self.normal(shape[-1], mean=1))

    def softmax(self, x: str, shape: Shape) -> None:
        self.add("Softmax", shape, x, axis=self.pick((-1, -1, 1)))

    def activation(self, x: str, shape: Shape) -> None:
        ops = "Relu Relu Sigmoid Tanh Gelu LeakyRelu HardSwish HardSigmoid Abs Neg Elu Softplus"
        self.add(self.pick(ops.split()), shape, x)

    def swish(self, x: str, shape: Shape) -> None:
        self.add("Mul", shape, x, self.add("Sigmoid", shape, x))

    def binary(self, x: str, shape: Shape) -> None:
        def broadcasts(other: Shape) -> bool:
            sizes = zip(shape, other, strict=False)
            return len(other) == len(shape) and all(b in (a, 1) for a, b in sizes)

        others = [name for name in self.floats if name != x and broadcasts(self.shapes[name])]
        sizes = [size if self.rng.random() < 0.4 else 1 for size in shape[1:]]
        constant = self.normal(*self.pick([(), sizes]), scale=0.5, mean=0.5)
        operands = [x, self.pick(others) if others and self.rng.random() < 0.6 else constant]
        op = self.pick(("Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"))
        self.add(op, shape, *operands[:: self.pick((1, 1, -1))])

    def reduce(self, x: str, shape: Shape) -> None:
        axis, op = self.axis(shape), self.pick(("ReduceMean", "ReduceMax", "ReduceSum"))
        self.add(op, _resized(shape, axis, 1), x, [axis])

    def argmax(self, x: str, shape: Shape) -> None:
        self.add("ArgMax", (*shape[:-1], 1), x, axis=-1)

    def transpose(self, x: str, shape: Shape) -> None:
        perm = [0, *map(int, 1 + self.rng.permutation(len(shape) - 1))]
        self.add("Transpose", [shape[axis] for axis in perm], x, perm=perm)

    def reshape(self, x: str, shape: Shape) -> None:
        new, rest = [], prod(shape[1:])
        for _ in range(self.pick((0, 1, 1, 2, 2))):
            new.append(self.pick([size for size in range(1, 65) if rest % size == 0]))
            rest //= new[-1]
        new = [*new, rest][:: self.pick((1, -1))]
        self.add("Reshape", (shape[0], *new), x, [0, *new])

    def slice(self, x: str, shape: Shape) -> None:
        axis = self.axis(shape)
        start, stop = sorted(map(int, self.rng.integers(0, shape[axis] + 1, 2)))
        kept = range(self.pick((0, start)), self.pick((stop, shape[axis])), self.pick((1, 1, 2)))
        new = _resized(shape, axis, len(kept))
        self.add("Slice", new, x, [kept.start], [kept.stop], [axis], [kept.step])

    def pad(self, x: str, shape: Shape) -> None:
        axis, (before, after) = self.axis(shape), self.rng.integers(0, 4, 2)
        mode = self.pick(("constant", "constant", "edge", "reflect"))
        pads = [*_resized([0] * len(shape), axis, before), *_resized([0] * len(shape), axis, after)]
        if mode == "constant" or max(before, after) < shape[axis]:
            self.add("Pad", _resized(shape, axis, shape[axis] + before + after), x, pads, mode=mode)

    def concat(self, x: str, shape: Shape) -> None:
        axis = self.axis(shape)
        ranked = [name for name in self.floats if len(self.shapes[name]) == len(shape)]
        fits = (n for n in ranked if _resized(self.shapes[n], axis, shape[axis]) == shape)
        other = self.pick(list(fits))
        new = _resized(shape, axis, shape[axis] + self.shapes[other][axis])
        self.add("Concat", new, x, other, axis=axis)

    def gather(self, x: str, shape: Shape) -> None:
        axis = self.axis(shape)
        sizes = [self.pick(_SIDES[:12]) for _ in range(1 if len(shape) == 4 else self.pick((1, 2)))]
        indices = self.rng.integers(0, shape[axis], sizes)
        self.add("Gather", (*shape[:axis], *sizes, *shape[axis + 1 :]), x, indices, axis=axis)

    def tile(self, x: str, shape: Shape) -> None:
        axis, times = self.axis(shape), self.pick((2, 3, 8))
        repeats = _resized([1] * len(shape), axis, times)
        self.add("Tile", _resized(shape, axis, shape[axis] * times), x, repeats)


def _resized(shape: Sequence[int], axis: int, size: int) -> Shape:
    return *shape[:axis], int(size), *shape[axis + 1 :]


def to_onnx(
    network: Network,
    ranges: Mapping[str, np.ndarray] | None = None,
    *,
    exposes_all: bool = False,
    jitter: float = 0,
) -> onnx.ModelProto:
    """In float, or quantized so that the values in `ranges` fit.

    A `jitter` moves each value at random: by that share of it, or by a step if it is quantized.
    """
    writer = _Writer(network, ranges if network.format != "float" else None, jitter)
    types = {name: np.dtype(network.input_type if name == "x" else "f4") for name in network.inputs}
    for name, dtype in types.items():
        writer.input(name, dtype)
    for node in network.nodes:
        writer.node(node)

    def declared(name: str) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(types[name])
        return helper.make_tensor_value_info(name, kind, network.shapes[name])

    names = [node.output for node in network.nodes] if exposes_all else network.outputs
    outputs = [helper.make_empty_tensor_value_info(writer.names[name]) for name in names]
    inputs = list(map(declared, network.inputs))
    graph = helper.make_graph(writer.nodes, "fuzz", inputs, outputs, writer.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


class _Writer:
    def __init__(
        self, network: Network, ranges: Mapping[str, np.ndarray] | None, jitter: float
    ) -> None:
        self._network, self._ranges, self._jitter = network, ranges, jitter
        self._type = np.uint8 if network.format == "u8" else np.uint16
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.names: dict[str, str] = {}  # What readers of a value read.
        self._encodings: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def input(self, name: str, dtype: np.dtype) -> None:
        x = name if dtype.kind == "f" else self._add("Cast", name, to=onnx.TensorProto.FLOAT)
        self.activation(x, x)
        self.names[name] = self.names[x]

    def node(self, node: Node) -> None:
        inputs = [self._operand(node, place) for place in range(len(node.inputs))]
        self.nodes.append(
            helper.make_node(node.op, inputs, [node.output], node.output, **node.attributes)
        )
        if node.op == "ArgMax":
            self.names[node.output] = node.output
        else:
            keeps = node.op in _KEEP_THE_ENCODING
            self.activation(node.output, str(node.inputs[0]) if keeps else node.output)

    def activation(self, name: str, like: str) -> None:
        self.names[name] = x = name
        noise = None
        if self._jitter and like == name:
            seed = float(len(self.nodes))
            noise = self._add("RandomUniformLike", x, low=-1.0, high=1.0, seed=seed)
        if self._ranges is None and noise:
            error = self._add("Mul", self._add("Mul", noise, np.float32(self._jitter)), x)
            self.names[name] = self._add("Add", x, error)
        if self._ranges is not None:
            encoding = self._encodings.get(like) or _affine(self._ranges[like], self._type)
            self._encodings[name] = encoding
            x = self._add("Add", x, self._add("Mul", noise, encoding[0])) if noise else x
            stored = self._add("QuantizeLinear", x, *encoding)
            self.names[name] = self._add("DequantizeLinear", stored, *encoding)

    def _operand(self, node: Node, place: int) -> str:
        x = node.inputs[place]
        if isinstance(x, str):
            return self.names[x]
        is_statistic = node.op == "Resize" or (node.op == "BatchNormalization" and place > 2)
        if self._ranges is None or x.dtype.kind != "f" or is_statistic:
            return self._constant(x)
        if node.op in ("Conv", "ConvTranspose", "MatMul") and place == 1:
            axis = int(node.op != "Conv")
            others = tuple(i for i in range(x.ndim) if i != axis or not self._network.per_channel)
            scales = (np.abs(x).max(others, keepdims=True) / 127).astype("f4")
            self._weight_scales = (
                scales.ravel() if self._network.per_channel else scales.reshape(())
            )
            stored, zeros = (
                np.rint(x / scales).astype("i1"),
                np.zeros_like(self._weight_scales, "i1"),
            )
            return self._add("DequantizeLinear", stored, self._weight_scales, zeros, axis=axis)
        if node.op == "Conv":
            scales = np.asarray(self._encodings[str(node.inputs[0])][0] * self._weight_scales)
            stored = np.rint(x / scales).clip(-(2**30), 2**30).astype("i4")
            return self._add("DequantizeLinear", stored, scales, axis=0)
        scale, zero = _affine(x, self._type)
        stored = np.clip(np.rint(x / scale) + zero, 0, np.iinfo(self._type).max).astype(self._type)
        return self._add("DequantizeLinear", stored, scale, zero)

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def _add(self, op: str, *operands: str | np.ndarray, **attributes: Any) -> str:
        name = f"{op[0]}{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name


def _affine(values: np.ndarray, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    low, high = min(float(values.min()), 0), max(float(values.max()), 1e-4)
    scale = (high - low) / np.iinfo(dtype).max
    return np.array(scale, "f4"), np.array(round(-low / scale), dtype)
