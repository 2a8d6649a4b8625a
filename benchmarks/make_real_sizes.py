"""Write models at the sizes that people use, with random weights, as NAME.onnx and NAME.inputs.npz.

The ops are those that PyTorch's exporter writes. The emulator takes long to run these models.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT


class Net:
    """A graph with random weights, written as `net.Relu(x)`. A list of integers is a constant."""

    def __init__(self) -> None:
        self.graph = helper.make_graph([], "net", [], [])
        self._random = np.random.default_rng(0)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def add(*inputs: str | list[int], outputs: Sequence[str] = (), **attributes: Any) -> Any:
            reads = [x if isinstance(x, str) else self.constant(np.array(x)) for x in inputs]
            count = attributes.get("num_outputs", 1)
            names = outputs or [f"t{len(self.graph.node)}_{i}" for i in range(count)]
            self.graph.node.append(
                helper.make_node(op, reads, names, f"{op}_{names[0]}", **attributes)
            )
            return names if "num_outputs" in attributes else names[0]

        return add

    def input(self, name: str, shape: Sequence[int]) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, FLOAT, shape))
        return name

    def constant(self, array: NDArray[Any]) -> str:
        name = f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def number(self, value: Any) -> str:
        return self.constant(np.array(value, np.float32))

    def weight(self, *shape: int, mean: float = 0) -> str:
        """A matrix, a kernel, or else small numbers around `mean`."""
        terms = {2: shape[0], 4: prod(shape[1:])}.get(len(shape), 400)
        return self.number(mean + self._random.standard_normal(shape, "f4") / terms**0.5)

    def model(self, outputs: dict[str, Sequence[int]]) -> onnx.ModelProto:
        self.graph.output.extend(
            helper.make_tensor_value_info(n, FLOAT, s) for n, s in outputs.items()
        )
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(self.graph, opset_imports=opsets, ir_version=9)

    def linear(self, x: str, before: int, after: int) -> Any:
        return self.Add(self.MatMul(x, self.weight(before, after)), self.weight(after))

    def norm(self, x: str, width: int) -> Any:
        return self.LayerNormalization(x, self.weight(width, mean=1), self.weight(width))

    def conv(self, x: str, before: int, after: int, side: int = 1, stride: int = 1) -> Any:
        kernel = self.weight(after, before, side, side)
        return self.Conv(x, kernel, self.weight(after), strides=[stride] * 2, pads=[side // 2] * 4)

    def silu(self, x: str) -> Any:
        return self.Mul(x, self.Sigmoid(x))

    def attention(
        self, x: str, width: int, heads: int, context: tuple[str, int] | None = None
    ) -> Any:
        source, source_width = context or (x, width)
        depth = width // heads
        q, k, v = (
            self.linear(x, width, width),
            *(self.linear(source, source_width, width) for _ in "kv"),
        )
        q, k, v = (
            self.Transpose(self.Reshape(t, [1, -1, heads, depth]), perm=order)
            for t, order in ((q, [0, 2, 1, 3]), (k, [0, 2, 3, 1]), (v, [0, 2, 1, 3]))
        )
        y = self.MatMul(self.Softmax(self.Mul(self.MatMul(q, k), self.number(depth**-0.5))), v)
        return self.linear(
            self.Reshape(self.Transpose(y, perm=[0, 2, 1, 3]), [1, -1, width]), width, width
        )

    def encoder(self, x: str, tokens: int, width: int, heads: int, layers: int) -> Any:
        x = self.Add(x, self.weight(1, tokens, width))
        for _ in range(layers):
            x = self.Add(x, self.attention(self.norm(x, width), width, heads))
            hidden = self.Gelu(self.linear(self.norm(x, width), width, 4 * width))
            x = self.Add(x, self.linear(hidden, 4 * width, width))
        return self.norm(x, width)


def vit(net: Net, layers: int = 12) -> onnx.ModelProto:
    """ViT-S/16 at 224 by 224: 197 tokens."""
    x = net.Conv(
        net.input("pixels", [1, 3, 224, 224]),
        net.weight(384, 3, 16, 16),
        net.weight(384),
        strides=[16, 16],
    )
    x = net.Concat(
        net.weight(1, 1, 384), net.Transpose(net.Reshape(x, [1, 384, 196]), perm=[0, 2, 1]), axis=1
    )
    return net.model({net.encoder(x, 197, 384, 6, layers): [1, 197, 384]})


def whisper(net: Net, layers: int = 4) -> onnx.ModelProto:
    """Whisper-tiny's encoder on 30 s: 1,500 tokens."""
    x = net.input("features", [1, 80, 3000])
    first, second = ((net.weight(384, before, 3), net.weight(384)) for before in (80, 384))
    x = net.Gelu(net.Conv(x, *first, pads=[1, 1]))
    x = net.Transpose(net.Gelu(net.Conv(x, *second, strides=[2], pads=[1, 1])), perm=[0, 2, 1])
    return net.model({net.encoder(x, 1500, 384, 6, layers): [1, 1500, 384]})


def yolo(net: Net) -> onnx.ModelProto:
    """YOLOv8n at 640 by 640, with the decoding of its boxes."""

    def unit(x: str, before: int, after: int, side: int = 1, stride: int = 1) -> Any:
        return net.silu(net.conv(x, before, after, side, stride))

    def block(x: str, before: int, after: int, count: int = 1, *, skips: bool = False) -> Any:
        half, parts = after // 2, net.Split(unit(x, before, after), axis=1, num_outputs=2)[:]
        for _ in range(count):
            y = unit(unit(parts[-1], half, half, 3), half, half, 3)
            parts.append(net.Add(parts[-1], y) if skips else y)
        return unit(net.Concat(*parts, axis=1), half * len(parts), after)

    def up(x: str, skip: str) -> Any:
        larger = net.Resize(
            x,
            "",
            net.number([1, 1, 2, 2]),
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        )
        return net.Concat(larger, skip, axis=1)

    def head(x: str, width: int) -> Any:
        sides = (net.conv(unit(unit(x, width, n, 3), n, n, 3), n, n) for n in (64, 80))
        return net.Reshape(net.Concat(*sides, axis=1), [1, 144, -1])

    stages = [unit(net.input("images", [1, 3, 640, 640]), 3, 16, 3, 2)]
    for width, count in ((32, 1), (64, 2), (128, 2), (256, 1)):
        stages.append(
            block(unit(stages[-1], width // 2, width, 3, 2), width, width, count, skips=True)
        )
    pools = [unit(stages[4], 256, 128)]
    for _ in range(3):
        pools.append(net.MaxPool(pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
    top = unit(net.Concat(*pools, axis=1), 512, 256)
    middle = block(up(top, stages[3]), 384, 128)
    small = block(up(middle, stages[2]), 192, 64)
    medium = block(net.Concat(unit(small, 64, 64, 3, 2), middle, axis=1), 192, 128)
    large = block(net.Concat(unit(medium, 128, 128, 3, 2), top, axis=1), 384, 256)
    x = net.Concat(head(small, 64), head(medium, 128), head(large, 256), axis=2)

    bins, classes = net.Slice(x, [0], [64], [1]), net.Slice(x, [64], [144], [1])
    bins = net.Softmax(
        net.Transpose(net.Reshape(bins, [1, 4, 16, 8400]), perm=[0, 2, 1, 3]), axis=1
    )
    reach = net.Reshape(
        net.Conv(bins, net.number(np.arange(16).reshape(1, 16, 1, 1))), [1, 4, 8400]
    )
    anchors = net.number(
        np.hstack([np.indices((n, n))[::-1].reshape(2, -1) for n in (80, 40, 20)])[None] + 0.5
    )
    low, high = (
        net.Sub(anchors, net.Slice(reach, [0], [2], [1])),
        net.Add(anchors, net.Slice(reach, [2], [4], [1])),
    )
    boxes = net.Concat(net.Div(net.Add(low, high), net.number(2)), net.Sub(high, low), axis=1)
    boxes = net.Mul(boxes, net.number(np.repeat([8, 16, 32], [6400, 1600, 400])[None]))
    return net.model({net.Concat(boxes, net.Sigmoid(classes), axis=1): [1, 84, 8400]})


def unet(net: Net, heads: int) -> onnx.ModelProto:
    """Stable Diffusion's first residual and transformer blocks: 320 channels at 64 by 64."""
    width, shape = 320, [1, 320, 64, 64]

    def group_norm(x: str) -> Any:
        x = net.InstanceNormalization(
            net.Reshape(x, [1, 32, -1]), net.number([1] * 32), net.number([0] * 32)
        )
        return net.Add(
            net.Mul(net.Reshape(x, shape), net.weight(width, 1, 1, mean=1)), net.weight(width, 1, 1)
        )

    x, text = net.input("latent", shape), net.input("text", [1, 77, 768])
    y = net.Add(
        net.conv(net.silu(group_norm(x)), width, width, 3), net.input("time", [1, width, 1, 1])
    )
    x = net.Add(x, net.conv(net.silu(group_norm(y)), width, width, 3))
    y = net.Reshape(
        net.Transpose(net.conv(group_norm(x), width, width), perm=[0, 2, 3, 1]), [1, 4096, width]
    )
    for context in (None, (text, 768)):
        y = net.Add(y, net.attention(net.norm(y, width), width, heads, context))
    z, parameters = net.norm(y, width), (net.weight(width, 8 * width), net.weight(8 * width))
    values, gates = net.Split(
        net.Add(net.MatMul(z, parameters[0]), parameters[1]), axis=2, num_outputs=2
    )
    y = net.Add(y, net.linear(net.Mul(values, net.Gelu(gates)), 4 * width, width))
    y = net.conv(net.Transpose(net.Reshape(y, [1, 64, 64, width]), perm=[0, 3, 1, 2]), width, width)
    return net.model({net.Add(x, y): shape})


def minilm(path: Path, tokens: int) -> onnx.ModelProto:
    model = onnx.load(path)
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, (1, tokens), strict=True):
            dim.dim_value = size
    del model.graph.value_info[:]
    return model


def save(model: onnx.ModelProto, path: Path) -> None:
    random, feed = np.random.default_rng(0), {}
    for value in model.graph.input:
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        low, high = {"input_ids": (1000, 20000), "attention_mask": (1, 2)}.get(value.name, (0, 1))
        array = (
            random.normal(size=shape) if dtype.kind == "f" else random.integers(low, high, shape)
        )
        feed[value.name] = array.astype(dtype)
    onnx.save(model, path)
    np.savez(path.with_suffix(".inputs.npz"), allow_pickle=False, **feed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--minilm", type=Path, help="MiniLM with symbolic sizes, to fix at 128 tokens"
    )
    args = parser.parse_args()
    models: dict[str, Callable[[Net], onnx.ModelProto]] = {
        "vit_224": vit,
        "whisper_30s": whisper,
        "yolo_640": yolo,
        "sd1_block": partial(unet, heads=8),
        "sd2_block": partial(unet, heads=5),
    }
    if args.minilm:
        models["minilm_128"] = lambda _: minilm(args.minilm, 128)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or models:
        save(models[name](Net()), args.folder / f"{name}.onnx")
        print(name, flush=True)


if __name__ == "__main__":
    main()
