"""Activations that exporters spell out."""

from __future__ import annotations

from math import pi, sqrt

from qnn_ep.compiler.fusions.algebra import MOVES, bounding
from qnn_ep.compiler.fusions.chains import is_free_product
from qnn_ep.compiler.fusions.matcher import Match, OneOf, Operand, fusion
from qnn_ep.compiler.fusions.matcher import OnnxPattern as P
from qnn_ep.ir.source import FUSED, SourceNode


def _scaled(x: Operand, factor: float) -> tuple[P, P]:
    return P("Mul", x, factor), P("Div", x, 1 / factor)


def _x_times(gate: Operand, factor: float) -> tuple[P, ...]:
    """The product of x, a gate and a number, in any order."""
    return (
        *_scaled(P("Mul", "x", gate), factor),
        P("Mul", OneOf(*_scaled("x", factor)), gate),
        P("Mul", "x", OneOf(*_scaled(gate, factor))),
    )


def _activation(match: Match, op: str, **attributes: str) -> list[SourceNode] | None:
    if not match.is_float_of_full_rank("x"):
        return None
    return [SourceNode(op, (match["x"],), match.root.outputs, attributes)]


@fusion(*_x_times(P("Add", P("Erf", OneOf(*_scaled("x", sqrt(0.5)))), 1.0), 0.5))
def gelu(match: Match) -> list[SourceNode] | None:
    return _activation(match, "Gelu")


_CUBIC, _SLOPE = 0.044715, sqrt(2 / pi)
_SQUARE = OneOf(P("Mul", "x", "x"), P("Pow", "x", 2.0))
_SQUARE_TERM = OneOf(P("Mul", _SQUARE, _CUBIC), P("Mul", P("Mul", "x", _CUBIC), "x"))
_CUBE_TERM = OneOf(
    P("Mul", OneOf(P("Pow", "x", 3.0), P("Mul", _SQUARE, "x")), _CUBIC), P("Mul", _SQUARE_TERM, "x")
)
_POLYNOMIAL = OneOf(
    P("Mul", P("Add", "x", _CUBE_TERM), _SLOPE), *_x_times(P("Add", _SQUARE_TERM, 1.0), _SLOPE)
)


@fusion(*_x_times(P("Add", P("Tanh", _POLYNOMIAL), 1.0), 0.5))
def tanh_gelu(match: Match) -> list[SourceNode] | None:
    """Spelled out, its cube overflows half precision from 40 up."""
    return _activation(match, "Gelu", approximate="tanh")


_SHIFTED = P("Add", "x", 3.0)
_RELU6 = OneOf(P("Clip", _SHIFTED, 0.0, 6.0), P("Clip", _SHIFTED, min=0.0, max=6.0))


@fusion(P("Mul", "x", P("HardSigmoid", "x", alpha=1 / 6, beta=0.5)), *_x_times(_RELU6, 1 / 6))
def hard_swish(match: Match) -> list[SourceNode] | None:
    return _activation(match, "HardSwish")


@fusion(P("Softmax", OneOf(P("Mul", "x", "factor"), P("Div", "x", "divisor"))))
def scaled_softmax(match: Match) -> list[SourceNode] | None:
    number = match.number("factor" if "factor" in match else "divisor", beside="x")
    # The backend subtracts the largest element before it scales, so the scale must be positive.
    if number is None or not 2**-10 <= number <= 2**10:
        return None
    shrinks = (number < 1) == ("factor" in match)
    makers = match.graph.producers
    source = makers.get(match["x"])
    while source and source.op in MOVES:
        source = makers.get(source.inputs[0])
    if shrinks and is_free_product(match.graph, source):
        return None  # The factor goes before the product, which could overflow.
    legacy = match.root.version < 13
    return match.fused(
        "ScaledSoftmax",
        "x",
        beta=number if "factor" in match else 1 / number,
        axis=match.root.attributes.get("axis", 1 if legacy else -1),
        with_later_axes=legacy,
    )


_RAISED = OneOf(*(P(op, ..., name="raised") for op in ("Add", "Clip", "Max", "Sum")))


@fusion(P("Log", OneOf(_RAISED, *(P(op, _RAISED, ..., name="move") for op in sorted(MOVES)))))
def floored_log(match: Match) -> list[SourceNode] | None:
    """As in a log spectrogram. If the floor rounds to zero, HTP gives -7.6 for silence."""
    raised, moves = match.node("raised"), [match.node("move")] if "move" in match else []
    x, bounds = bounding(match.graph, raised) or ("", [])
    if not bounds or bounds[0][0] == "Min" or bounds[0][1] >= 2**-18:
        return None
    others = raised.inputs if raised.op != "Clip" else (x,)
    log = SourceNode("FlooredLog", (x, *others), raised.outputs, {"bounds": bounds}, FUSED)
    return [log, *moves, SourceNode("Identity", match.root.inputs, match.root.outputs)]
