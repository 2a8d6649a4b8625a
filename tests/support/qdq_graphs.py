"""Random quantized networks. HTP merges neighbouring ops, and some faults show only then."""

import numpy as np

from qnn_ep.ir.source.cpu import cpu_session
from support.qdq import Quantized, fit


def _scalar(op, low, high):
    def build(m, x, y, channels):
        operands = [x, m.c(m.rng.uniform(low, high) * m.rng.choice([-1, 1, 1]))]
        return m.node(op, *m.rng.permutation(operands))

    return build


def _conv(size, depthwise=False, then=None):
    def build(m, x, y, channels):
        values = m.normal(channels, 1 if depthwise else channels, size, size)
        w = m.w(values=values / np.sqrt(values[0].size), axis=0)
        group = channels if depthwise else 1
        result = m.Conv(x, w, m.bias(channels, x, w), group=group, pads=[size // 2] * 4)
        return m.node(then, result) if then else result

    return build


def _unary(op, *operands, **attributes):
    return lambda m, x, y, channels: m.node(op, x, *operands, **attributes)


def _binary(op):
    return lambda m, x, y, channels: m.node(op, x, y)


def _by_channel(op):
    return lambda m, x, y, channels: m.node(op, x, m.c(m.rng.uniform(0.5, 1, (channels, 1, 1))))


def _gated(m, x, y, channels):
    return m.Mul(x, m.requantized(m.Sigmoid(m.requantized(m.GlobalAveragePool(y)))))


def _halves_swapped(m, x, y, channels):
    first = m.requantized(m.Slice(x, [channels // 2], [channels], [1]))
    return m.Concat(first, m.requantized(m.Slice(y, [0], [channels // 2], [1])), axis=1)


def _padded_pool(m, x, y, channels):
    return m.MaxPool(m.requantized(m.Pad(x, [0, 0, 1, 1] * 2)), kernel_shape=[3, 3])


WINDOW = {"kernel_shape": [3, 3], "pads": [1] * 4}
# Each keeps the shape, so that they follow one another in any order.
LAYERS = [
    *map(_binary, ["Add", "Add", "Mul", "Mul", "Mul", "Max"]),
    *(_scalar(op, 0.3, 1.5) for op in ["Add", "Add", "Sub", "Mul", "Mul"]),
    *map(_by_channel, ["Add", "Mul", "PRelu"]),
    *map(
        _unary, ["Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"]
    ),
    _conv(1),
    _conv(1, then="Relu"),
    _conv(3),
    _conv(3, depthwise=True),
    _unary("Clip", -1.0, 2.0),
    _unary("AveragePool", **WINDOW),
    _unary("MaxPool", **WINDOW),
    _unary("Transpose", perm=[0, 1, 3, 2]),
    _binary("MatMul"),
    _gated,
    _halves_swapped,
    _padded_pool,
]


class Network(Quantized):
    """`types` are those of the activations; each one draws its own."""

    def __init__(self, types, seed, depth):
        super().__init__(types[0], seed)
        self.types = types
        channels, side = self.rng.choice([8, 24, 32, 64]), self.rng.choice([7, 8, 12, 16])
        values = [self.x(1, channels, side, side) for _ in range(2)]
        while len(values) < 2 + depth:
            layer = LAYERS[self.rng.integers(len(LAYERS))]
            other = values[self.rng.integers(len(values))]
            before = len(self._nodes)
            values.append(self.requantized(layer(self, values[-1], other, int(channels))))
            if self._is_flat:  # A constant leaves the layers after it nothing to test.
                del self._nodes[before:], values[-1]
        self._outputs = list(dict.fromkeys([values[-1], str(self.rng.choice(values[2:]))]))

    def requantized(self, name):
        self._outputs = [name]
        (values,) = cpu_session(self.bytes()).run(None, self.feed)
        is_step = np.unique(values.round(2)).size <= 2  # One step of its input can flip it.
        self._is_flat = is_step or np.ptp(values) <= 0.05 * np.abs(values).max()
        scale, zero = fit(values, self.rng.choice(self.types))
        return self._dequantized(self.QuantizeLinear(name, scale, zero), scale, zero)
