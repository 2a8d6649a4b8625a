"""The layers that sweeps.py measures, each as a function of one size."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config


def weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 16


def model(inputs: str, body: str, **constants: object) -> bytes:
    """`body` is in ONNX's text syntax, and makes the floats `y`."""
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    proto = onnx.parser.parse_model(f"{header} layer ({inputs}) => (y) {{ {body} }}")
    arrays = (numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    proto.graph.initializer.extend(arrays)
    return proto.SerializeToString()


def wide_signal(steps: int) -> bytes:
    body = "a = Conv<pads=[1, 1]>(x, first)  g = Gelu(a)  y = Conv<pads=[1, 1]>(g, second)"
    first, second = weights(2, 256, 256, 3)
    return model(f"float[1, 256, {steps}] x", body, first=first, second=second)


def attention(tokens: int) -> bytes:
    projections = "".join(
        f"{x}0 = MatMul(x, w{x})  {x}1 = Reshape({x}0, heads)  {x} = Transpose<perm={perm}>({x}1) "
        for x, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    body = f"""{projections} s = MatMul(q, k)  p = Softmax(s)  m = MatMul(p, v)
               t = Transpose<perm=[0, 2, 1, 3]>(m)  r = Reshape(t, merged)  y = MatMul(r, wo)"""
    matrices = dict(zip(("wq", "wk", "wv", "wo"), weights(4, 256, 256), strict=True))
    shapes = {"heads": [1, tokens, 4, 64], "merged": [1, tokens, 256]}
    return model(f"float[1, {tokens}, 256] x", body, **matrices, **shapes)


def grouped_queries(queries: int) -> bytes:
    repeats = "".join(
        f"{x}1 = Unsqueeze({x}0, two)  {x}2 = Expand({x}1, groups)  {x} = Reshape({x}2, heads) "
        for x in "kv"
    )
    body = f"""{repeats} t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)
               y = MatMul(p, v)"""
    inputs = f"float[1, 9, {queries}, 64] q, float[1, 3, 512, 64] k0, float[1, 3, 512, 64] v0"
    return model(inputs, body, two=[2], groups=[1, 3, 3, 512, 64], heads=[1, 9, 512, 64])


def rotation(channels: int) -> bytes:
    body = """a = Slice(x, start, half, last)  b = Slice(x, half, end, last)  n = Neg(b)
              r = Concat<axis=3>(n, a)  y = Mul(r, sines)"""
    bounds = {"start": [0], "half": [channels // 2], "end": [channels], "last": [3]}
    return model(f"float[1, 8, 64, {channels}] x", body, sines=weights(64, channels), **bounds)


def stem(side: int) -> bytes:
    body = """c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)  r = Relu(c)
              y = GlobalAveragePool(r)"""
    return model(f"float[1, 3, {side}, {side}] x", body, w=weights(32, 3, 3, 3))


def signal(channels: int) -> bytes:
    inputs = f"float[1, {channels}, 4000] x"
    return model(inputs, "y = Conv<strides=[4]>(x, w)", w=weights(64, channels, 8))


def embedding(words: int) -> bytes:
    return model("int32[1, 32] x", "y = Gather(table, x)", table=weights(words, 256))


def float_blocks(rows: int) -> bytes:
    body = "y = com.microsoft.MatMulNBits<K=1024, N=4096, bits=4, block_size=32>(x, w, scales)"
    steps = np.random.default_rng(0).integers(0, 256, (4096, 32, 16), np.uint8)
    return model(f"float[{rows}, 1024] x", body, w=steps, scales=weights(4096, 32))


def wide_product(rows: int, kernel: int = 1) -> bytes:
    """16-bit activations, and 8-bit weights whose zero point is off centre."""
    op = "MatMul" if kernel == 1 else f"Conv<pads={[kernel // 2] * 4}>"
    body = f"""q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
               w = DequantizeLinear(stored, step, off_centre)  p = {op}(d, w)
               r = QuantizeLinear(p, step, zero)  y = DequantizeLinear(r, step, zero)"""
    side = int(rows**0.5)
    image, shape = [1, 32, side, side], (32, 32, kernel, kernel)
    if kernel == 1:
        image, shape = [rows, 32], shape[:2]
    stored = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    grid = {"step": np.float32(1e-3), "zero": np.uint16(32768), "off_centre": np.uint8(110)}
    return model(f"float{image} x", body, stored=stored, **grid)


def cached_attention(queries: int = 1, rows: int = 1024) -> bytes:
    body = """k = Concat<axis=2>(keys, q)  v = Concat<axis=2>(values, q)
              t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)
              y = MatMul(p, v)"""
    cache = f"float[1, 6, {rows}, 64]"
    return model(f"float[1, 6, {queries}, 64] q, {cache} keys, {cache} values", body)


def recurrent(inputs: int) -> bytes:
    gates = {"w": weights(1, 1024, inputs), "r": weights(1, 1024, 256)}
    return model(f"float[16, 1, {inputs}] x", "y = LSTM<hidden_size=256>(x, w, r)", **gates)


def encoder(tokens: int, width: int = 384, layers: int = 2) -> bytes:
    """Layers as in BERT."""
    steps: list[str] = []
    constants: dict[str, object] = {"heads": [1, tokens, -1, 64], "merged": [1, tokens, width]}

    def apply(op: str, *inputs: str) -> str:
        steps.append(f"t{len(steps)} = {op}({', '.join(inputs)})")
        return f"t{len(steps) - 1}"

    def learned(*shape: int, around: float = 0) -> str:
        name, random = f"w{len(constants)}", np.random.default_rng(len(constants))
        constants[name] = around + random.standard_normal(shape, np.float32) / 16
        return name

    def linear(x: str, inputs: int = width, outputs: int = width) -> str:
        return apply("Add", apply("MatMul", x, learned(inputs, outputs)), learned(outputs))

    def normalized_sum(x: str, y: str) -> str:
        gain, bias = learned(width, around=1), learned(width)
        return apply("LayerNormalization", apply("Add", x, y), gain, bias)

    x, by_head = "x", "Transpose<perm=[0, 2, 1, 3]>"
    for _ in range(layers):
        q, k, v = (apply("Reshape", linear(x), "heads") for _ in "qkv")
        scores = apply("MatMul", apply(by_head, q), apply("Transpose<perm=[0, 2, 3, 1]>", k))
        mixed = apply(by_head, apply("MatMul", apply("Softmax", scores), apply(by_head, v)))
        x = normalized_sum(x, linear(apply("Reshape", mixed, "merged")))
        x = normalized_sum(x, linear(apply("Gelu", linear(x, outputs=4 * width)), 4 * width))
    body = "\n".join([*steps, f"y = Identity({x})"])
    return model(f"float[1, {tokens}, {width}] x", body, **constants)


def quantized_encoder(tokens: int, width: int = 256, *, bits: int) -> bytes:
    """By ONNX Runtime's recipe for QNN, with 8-bit weights, on one random input."""
    proto = onnx.shape_inference.infer_shapes(onnx.load_from_string(encoder(tokens, width)))
    samples = iter([{"x": weights(1, tokens, width) * 16}])

    class Reader(CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(samples, None)

    activations = QuantType.QUInt16 if bits == 16 else QuantType.QUInt8
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(proto, source)
        quantize(source, result, get_qnn_qdq_config(source, Reader(), activation_type=activations))
        return result.read_bytes()
