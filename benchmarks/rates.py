"""What the compiler's estimate lets a chip read and multiply in a cycle, at best.

These are the rates of qnn_ep/compiler/floor.py. Each is the difference between a short and a long
chain of one large convolution, so that reading the input and writing the output drop out.
"""

from __future__ import annotations

import argparse

import numpy as np
import onnx_ir

from qnn_ep.options import parse_options
from qnn_ep.tools.measure.cycles import cost_of
from qnn_ep.tools.measure.runners import Npu
from qnn_ep.tools.model.editing import as_proto
from qnn_ep.tools.model.node_writer import NodeWriter, Steps

STEPS = {"half": None, "wide": Steps.symmetric(4), "narrow": Steps.symmetric(4, np.uint8)}


def cycles(soc: int, steps: Steps | None, channels: int, side: int, taps: int, layers: int) -> int:
    x = onnx_ir.val("x", onnx_ir.DataType.FLOAT, [1, channels, side, side])
    graph = onnx_ir.Graph([x], [], nodes=[], opset_imports={"": 21}, name="chain")
    add, random = NodeWriter(graph, "chain"), np.random.default_rng(0)
    for _ in range(layers):
        w = random.integers(-127, 128, (channels, channels, taps, taps), np.int8)
        real = add.DequantizeLinear(w, 1e-4, np.int8(0)) if steps else w * 1e-4
        x = add.Conv(add.rounded(x, steps), real, pads=[taps // 2] * 4)
    graph.outputs.append(add.rounded(x, steps))
    model = as_proto(onnx_ir.Model(graph, ir_version=10)).SerializeToString()
    options = parse_options({"soc_model": soc, "profiling_level": "basic", "worker_process": 0})
    return cost_of(Npu(model, options)).cycles


def per_layer(soc: int, steps: Steps | None, channels: int, side: int, taps: int) -> float:
    short, long = (cycles(soc, steps, channels, side, taps, layers) for layers in (2, 6))
    return (long - short) / 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soc", type=int, default=52)
    soc = parser.parse_args().soc
    print(f"bytes read: {2048**2 / per_layer(soc, STEPS['narrow'], 2048, 1, 1):.1f}")
    for name, steps in STEPS.items():
        print(f"{name}: {(256 * 64 * 3) ** 2 / per_layer(soc, steps, 256, 64, 3):,.0f}")


if __name__ == "__main__":
    main()
