"""QDQ models that are calibrated on their own input, and a check in steps of the output."""

import numpy as np
import onnx

from qnn_ep.ir.source.cpu import cpu_session
from support.checks import open_session, reference
from support.model import Model

TYPES = ("uint8", "int8", "uint16", "int16")


def fit(values, dtype, symmetric=False, axis=None, bits=None):
    """The scale and zero point that a quantizer would choose."""
    bits, signed = bits or 8 * np.dtype(dtype).itemsize, np.dtype(dtype).kind == "i"
    first = -(1 << (bits - 1)) if signed else 0
    others = tuple(i for i in range(np.ndim(values)) if i != axis)
    low, high = np.minimum(np.min(values, others), 0), np.maximum(np.max(values, others), 0)
    high = np.where(high == low, 1.0, high)
    if symmetric:
        scale = np.maximum(-low, high) / ((1 << (bits - 1)) - 1)
        zero = np.full(np.shape(scale), first + (1 << (bits - 1)))
    else:
        scale = (high - low) / ((1 << bits) - 1)
        zero = np.rint(first - low / scale)
    return np.asarray(scale, np.float32), np.asarray(zero, dtype)


def quantized(values, scale, zero, axis=None):
    shape = [-1 if i == axis else 1 for i in range(np.ndim(values))]
    steps = np.rint(np.float64(values) / scale.reshape(shape)) + zero.reshape(shape)
    limits = np.iinfo(zero.dtype)
    return np.asarray(steps.clip(limits.min, limits.max), zero.dtype)


def nibbles(m, values):
    """Adds an int4 or uint4 constant, and returns its name."""
    kind = onnx.TensorProto.INT4 if values.dtype == np.int8 else onnx.TensorProto.UINT4
    return m.constant(values.astype(onnx.helper.tensor_dtype_to_np_dtype(kind)))


class Quantized(Model):
    """Its inputs and outputs are integers, so that every step of error is the op's own.

    `slack` widens the range of each activation, and so moves its zero point: the low and high
    bounds grow by these shares of the range. `output_slack` may be negative, to saturate.
    `size` multiplies every input.
    """

    def __init__(self, dtype, seed=0, slack=(0, 0), output_slack=(0, 0), size=1.0, opset=21):
        super().__init__(opset)
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(seed)
        self.slack, self.output_slack, self.size = slack, output_slack, size
        self.scales = {}

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def x(self, *shape, values=None, dtype=None, encoding=None):
        values = (self.normal(*shape) if values is None else values) * self.size
        scale, zero = encoding or _with_slack(values, dtype or self.dtype, self.slack)
        return self._dequantized(self.input(quantized(values, scale, zero)), scale, zero)

    def positive(self, *shape):
        return self.x(values=self.rng.uniform(1, 4, shape))

    def c(self, values):
        """A constant, quantized as an activation is."""
        scale, zero = fit(values, self.dtype)
        return self._dequantized(quantized(values, scale, zero), scale, zero)

    def w(self, *shape, values=None, axis=None, dtype="int8", symmetric=True, bits=None):
        values = self.normal(*shape) if values is None else values
        if axis is not None:
            gains = [n if i == axis else 1 for i, n in enumerate(values.shape)]
            values = values * self.rng.uniform(0.2, 1, gains)
        scale, zero = fit(values, dtype, symmetric, axis, bits)
        steps = quantized(values, scale, zero, axis)
        if bits == 4:
            steps, zero = nibbles(self, steps), nibbles(self, zero)
        return self._dequantized(steps, scale, zero, axis=axis or 0)

    def bias(self, size, x, w, factor=1.0):
        """With the scale of the product of `x` and `w`, times `factor`."""
        scale = np.asarray(self.scales[x] * self.scales[w] * factor, np.float32)
        zero = np.zeros(scale.shape, np.int32)
        steps = quantized(self.normal(size) * self.size / 2, scale, zero, 0 if scale.ndim else None)
        return self._dequantized(steps, scale, zero, axis=0)

    def _dequantized(self, steps, scale, zero, **attributes):
        name = self.DequantizeLinear(steps, scale, zero, **attributes)
        self.scales[name] = scale
        return name

    def finish(self, names, dtype=None, encoding=None):
        """Quantizes those of the named values that are floats, and makes them the outputs."""
        names = [names] if isinstance(names, str) else list(names)
        self._outputs = names
        values = cpu_session(self.bytes()).run(None, self.feed)
        self._outputs = [
            self.QuantizeLinear(
                name, *(encoding or _with_slack(value, dtype or self.dtype, self.output_slack))
            )
            if value.dtype.kind == "f"
            else name
            for name, value in zip(names, values, strict=True)
        ]
        self.exact = [value.dtype.kind != "f" for value in values]
        return self


def _with_slack(values, dtype, slack):
    low, high = min(np.min(values), 0), max(np.max(values), 0)
    return fit(np.array([low - slack[0] * (high - low), high + slack[1] * (high - low)]), dtype)


def steps_off(model, session):
    """The most that an output differs from the CPU provider's. Indices and flags must not."""
    worst = 0
    exact = getattr(model, "exact", None)
    pairs = zip(session.run(None, model.feed), reference(model), strict=True)
    for index, (got, want) in enumerate(pairs):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if exact and exact[index]:
            np.testing.assert_array_equal(got, want)
        worst = max(worst, int(np.abs(got.astype(np.int64) - want).max()))
    return worst


def check_steps(model, steps=2, **options):
    """Assert that the whole model runs on the backend, within `steps` of the CPU provider."""
    session = open_session(model, **options)
    assert steps_off(model, session) <= steps
    return session
