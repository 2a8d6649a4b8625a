"""Models for the tests of optimizations, in float or with QDQ pairs around every op."""

import numpy as np
from onnx import helper, numpy_helper

from qnn_ep.api import provider_of
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.sqnr import sqnr
from support.checks import open_session, qnn_ops, reference
from support.model import Model, normal

FLOAT, U8, U16 = "float", "u8", "u16"
KINDS = (FLOAT, U8, U16)


class Net(Model):
    def __init__(self, kind=FLOAT):
        super().__init__()
        self.kind, self.unquantized = kind, {}  # The second has what each DQ stands for.

    def held(self, x, low=-6.0, high=6.0):
        """An activation, quantized to this range."""
        if self.kind == FLOAT:
            return x
        dtype = np.uint8 if self.kind == U8 else np.uint16
        scale = (high - low) / np.iinfo(dtype).max
        y = self.qdq(x, scale, dtype(round(-low / scale)))
        self.unquantized[y] = x
        return y

    def fed(self, *shape):
        return self.held(self.input(normal(*shape, seed=len(self.feed))))

    def weights(self, *shape, fan_in, axis=None):
        """With `axis`, quantized weights have a scale for each channel."""
        w = normal(*shape, seed=next(self._numbers), scale=fan_in**-0.5)
        if self.kind == FLOAT:
            return w
        if axis is None:
            scale = float(np.abs(w).max()) / 120
            stored = (np.rint(w / scale) + 125).astype("u1")
            y = self.DequantizeLinear(stored, scale, np.uint8(125))
            self.unquantized[y] = w
            return y
        others = tuple(i for i in range(w.ndim) if i != axis)
        scales = np.abs(w).max(others, keepdims=True) / np.float32(127)
        stored, zeros = np.rint(w / scales).astype("i1"), np.zeros(scales.size, "i1")
        return self.DequantizeLinear(stored, scales.ravel(), zeros, axis=axis)

    def in_float(self):
        """The outputs of the model that was quantized."""
        proto = self.proto()
        for node in proto.graph.node:
            source = self.unquantized.get(node.output[0])
            if isinstance(source, str):
                node.CopyFrom(helper.make_node("Identity", [source], node.output[:]))
            elif source is not None:
                value = numpy_helper.from_array(source)
                node.CopyFrom(helper.make_node("Constant", [], node.output[:], value=value))
        return cpu_session(proto.SerializeToString()).run(None, self.feed)

    def number(self, value):
        return value if self.kind == FLOAT else self.held(self.constant(value), 0.0, value)

    def linear(self, x, inputs, outputs):
        return self.held(self.MatMul(x, self.weights(inputs, outputs, fan_in=inputs)))

    def conv(self, x, *shape, per_channel=False, **attributes):
        w = self.weights(*shape, fan_in=np.prod(shape[1:]), axis=0 if per_channel else None)
        return self.held(self.Conv(x, w, normal(shape[0], scale=0.3), **attributes))

    def attention(self, x, tokens, heads, depth, mask=None):
        width = heads * depth

        def project(perm):
            y = self.held(self.Reshape(self.linear(x, width, width), [1, tokens, heads, depth]))
            return self.held(self.Transpose(y, perm=perm))

        q, k, v = project([0, 2, 1, 3]), project([0, 2, 3, 1]), project([0, 2, 1, 3])
        scores = self.held(self.MatMul(q, k), -48.0, 48.0)
        scores = self.held(self.Div(scores, self.number(8.0)))
        if mask is not None:
            scores = self.held(self.Add(scores, mask), -12.0, 12.0)
        mixed = self.held(self.MatMul(self.held(self.Softmax(scores), 0.0, 1.0), v), -3.0, 3.0)
        merged = self.held(self.Transpose(mixed, perm=[0, 2, 1, 3]), -3.0, 3.0)
        merged = self.held(self.Reshape(merged, [1, tokens, width]), -3.0, 3.0)
        return self.linear(merged, width, width)


def cycles(session):
    return sum(event.value for event in provider_of(session).take_events() if event.type == 2006)


def check_optimization(
    model, name, *, fires=True, cheaper=False, against_float=False, enough_db=74
):
    """Assert whether the optimization changes the graph, and that it loses no accuracy.

    One that changes where a quantized model rounds is judged `against_float`.
    Returns the ops with and without it.
    """
    options = {"soc_model": 52, "profiling_level": "basic"}
    on, off = (open_session(model, rewrites=names, **options) for names in (name, f"-{name}"))
    costs, ops = (cycles(on), cycles(off)), (qnn_ops(on), qnn_ops(off))
    assert (costs[0] != costs[1] or ops[0] != ops[1]) == fires
    if cheaper:
        assert costs[0] < costs[1]
    expected = model.in_float() if against_float else reference(model)
    results = expected, on.run(None, model.feed), off.run(None, model.feed)
    for want, got, before in zip(*results, strict=True):
        assert sqnr(want, got) > max(15, min(sqnr(want, before) - 1, enough_db))
    return ops
