"""Activation functions."""

from __future__ import annotations

import math

from qnn_ep.compiler.builders.elementwise import one_to_one
from qnn_ep.compiler.emitter import broadcast_shape
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc, fit
from qnn_ep.ir.ops import HARD_SIGMOID

MICROSOFT = "com.microsoft"

for _op in (Op.HardSwish, Op.Relu, Op.Sigmoid, Op.Tanh):
    builder(_op.name)(one_to_one(_op))


@builder("LeakyRelu")
def leaky_relu(b: Emitter, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return b.emit(Op.Prelu, x, b.scalar(alpha, like=x))


@builder("PRelu", since=7)
def prelu(b: Emitter, x: Tensor, slope: Tensor) -> Tensor:
    c = Calc(b)
    if x.is_float and broadcast_shape(x, slope) == x.shape:
        return b.emit(Op.Prelu, x, slope)
    return c.add(c.max(x, 0), c.mul(c.min(x, 0), slope))


@builder("Elu")
def elu(b: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return b.emit(Op.Elu, x, alpha=alpha)


@builder("Selu")
def selu(b: Emitter, x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return Calc(b).scaled(elu(b, x, alpha=alpha), gamma)


@builder("Celu", limits="alpha is positive")
def celu(b: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    require(alpha > 0, "alpha must be positive")
    c = Calc(b)
    return c.scaled(elu(b, c.scaled(x, 1 / alpha)), alpha)


@builder("HardSigmoid")
def hard_sigmoid(b: Emitter, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if x.is_constant:
        return b.constant((x.value * alpha + beta).clip(0, 1), x.dtype)
    return b.emit(Op.ElementWiseNeuron, x, operation=HARD_SIGMOID, alpha=alpha, beta=beta)


@builder("ThresholdedRelu")
def thresholded_relu(b: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    c = Calc(b)
    return c.where(c.greater(x, alpha), x, 0)


@builder("Shrink", limits="floats")
def shrink(b: Emitter, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    require(x.is_float, "only float input is supported")
    c = Calc(b)
    above = c.where(c.greater(x, lambd), c.sub(x, bias), 0)
    return c.where(c.less(x, -lambd), c.add(x, bias), above)


@builder("Softsign")
def softsign(b: Emitter, x: Tensor) -> Tensor:
    c = Calc(b)
    return c.div(x, c.add(c.abs(x), 1))


def _log1p_over_x(x: float) -> float:
    return math.log1p(x) / x


@builder("Softplus")
def softplus(b: Emitter, x: Tensor) -> Tensor:
    """max(x, 0) + log(1 + exp(-|x|)). Adding the 1 would round a small result away."""
    c = Calc(b)
    tail = c.exp(c.neg(c.abs(x)))
    ratio = c.polynomial(tail, fit(_log1p_over_x, 1, 3 if b.target.is_htp else 7))
    return c.add(b.emit(Op.Relu, x), c.mul(tail, ratio))


@builder("Mish")
def mish(b: Emitter, x: Tensor) -> Tensor:
    """tanh(softplus(x)) is n / (n + 2), for n = exp(x) * (exp(x) + 2)."""
    c = Calc(b)
    growth = c.exp(c.min(x, 4.75 if b.target.is_htp else 20))  # The ratio is 1 from here on.
    n = c.mul(growth, c.add(growth, 2))
    return c.mul(x, c.bounded_div(n, c.add(n, 2)))


@builder("Swish")
def swish(b: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    c = Calc(b)
    return c.mul(x, c.sigmoid(c.scaled(x, alpha)))


@builder("QuickGelu", domain=MICROSOFT)
def quick_gelu(b: Emitter, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(b, x, alpha=alpha)


@builder("Gelu", limits="on HTP both forms are one op; they differ by less than 0.0005")
@builder("Gelu", domain=MICROSOFT)
def gelu(b: Emitter, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none" or b.target.is_htp:
        return b.emit(Op.Gelu, x)
    c, slope = Calc(b), math.sqrt(8 / math.pi)
    return c.mul(x, c.sigmoid(c.mul(x, c.polynomial(c.mul(x, x), (slope, 0.044715 * slope)))))


@builder("BiasGelu", domain=MICROSOFT)
def bias_gelu(b: Emitter, x: Tensor, bias: Tensor) -> Tensor:
    return gelu(b, Calc(b).add(x, bias))


@builder("FastGelu", domain=MICROSOFT)
def fast_gelu(b: Emitter, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(b, Calc(b).add(x, bias) if bias else x, approximate="tanh")
