"""Normalizations that exporters spell out. Their squares overflow half precision.

Scale and bias need no guard: the fused node's builder applies them with ONNX's broadcasting.
"""

from __future__ import annotations

from qnn_ep.compiler.fusions.matcher import Match, OneOf, Operand, fusion
from qnn_ep.compiler.fusions.matcher import OnnxPattern as P
from qnn_ep.ir.source import SourceNode


def _root_and_inverse(x: Operand) -> tuple[OneOf, OneOf]:
    """sqrt(mean(x * x) + epsilon), and its reciprocal."""
    square = OneOf(P("Pow", x, 2.0), P("Mul", x, x))
    shifted = P("Add", P("ReduceMean", square, ..., name="mean square"), "epsilon")
    root = OneOf(P("Sqrt", shifted), P("Pow", shifted, 0.5))
    return root, OneOf(P("Reciprocal", root), P("Div", 1.0, root), P("Pow", shifted, -0.5))


def _normalized(x: Operand) -> tuple[P, ...]:
    """With scale and bias first, so that the longest form is the one that matches."""
    root, inverse = _root_and_inverse(x)
    bare = P("Div", x, root), P("Mul", x, inverse)
    scaled = P("Mul", OneOf(*bare), "scale"), P("Mul", x, P("Mul", inverse, "scale"))
    return P("Add", OneOf(*scaled), "bias"), *scaled, *bare


_MEAN = P("ReduceMean", "x", ..., name="mean")
_CENTRED = P("Sub", "x", _MEAN)
# TensorFlow's form: x * gain + (bias - mean * gain).
_GAIN = P("Mul", _root_and_inverse(_CENTRED)[1], "scale", name="gain")
_DISTRIBUTED = P("Add", P("Mul", "x", _GAIN), P("Sub", "bias", P("Mul", _MEAN, _GAIN)))


def _reduced_axes(match: Match, name: str) -> tuple[int, ...] | None:
    """The axes of a reduction that keeps them, if they are known."""
    node, rank = match.node(name), match.rank("x")
    axes = node.attributes.get("axes")
    if any(node.inputs[1:]):
        constant = match.graph.constant(node.inputs[1])
        axes = None if constant is None else constant.reshape(-1).tolist()
    if not axes or not node.attributes.get("keepdims", 1):
        return None
    return tuple(sorted({axis % rank if rank else axis for axis in axes}))


def _is_parameter(match: Match, name: str) -> bool:
    """Anything else stays a node of its own, which another fusion may want."""
    if name not in match or match.graph.values[match[name]].is_constant:
        return True
    source = match.graph.producers.get(match[name])
    return source is None or all(match.graph.values[x].is_constant for x in source.reads)


def _normalization(match: Match, *, centred: bool) -> list[SourceNode] | None:
    axes, epsilon = _reduced_axes(match, "mean square"), match.number("epsilon", beside="x")
    if axes is None or epsilon is None or epsilon < 0 or not match.is_float_of_full_rank("x"):
        return None
    if centred and _reduced_axes(match, "mean") != axes:
        return None
    if not (_is_parameter(match, "scale") and _is_parameter(match, "bias")):
        return None
    return match.fused(
        "Normalize", "x", "scale", "bias", axes=axes, epsilon=epsilon, centred=centred
    )


@fusion(*_normalized(_CENTRED), _DISTRIBUTED)
def layer_norm(match: Match) -> list[SourceNode] | None:
    return _normalization(match, centred=True)


@fusion(*_normalized("x"))
def rms_norm(match: Match) -> list[SourceNode] | None:
    return _normalization(match, centred=False)


_TINY_EPSILON = 1e-11  # Its root is still far below half precision's normal numbers.
_LENGTH = P("ReduceL2", "x", ..., name="length")
_FLOORED = OneOf(P("Clip", _LENGTH, "epsilon"), P("Max", _LENGTH, "epsilon"))


def _unit_length(match: Match) -> list[SourceNode] | None:
    axes, epsilon = _reduced_axes(match, "length"), match.number("epsilon", beside="x")
    if axes is None or len(axes) > 1 or epsilon is None or not 0 < epsilon <= _TINY_EPSILON:
        return None
    return [SourceNode("LpNormalization", (match["x"],), match.root.outputs, {"axis": axes[0]})]


@fusion(P("Div", "x", OneOf(_FLOORED, P("Expand", _FLOORED, "shape"))))
def l2_norm(match: Match) -> list[SourceNode] | None:
    """PyTorch's `normalize`. Its floor only keeps zero from being divided by zero."""
    return None if "shape" in match and not _is_shape_of_x(match) else _unit_length(match)


_SQUARES = OneOf(
    P("ReduceSum", OneOf(P("Mul", "x", "x"), P("Pow", "x", 2.0)), ..., name="length"),
    P("ReduceSumSquare", "x", ..., name="length"),
)
_ROOT = P("Sqrt", OneOf(P("Max", _SQUARES, "epsilon"), P("Clip", _SQUARES, "epsilon")))


@fusion(P("Mul", "x", OneOf(P("Reciprocal", _ROOT), P("Div", 1.0, _ROOT))), P("Div", "x", _ROOT))
def tensorflow_l2_norm(match: Match) -> list[SourceNode] | None:
    """TensorFlow's `l2_normalize`, whose floor is under the root."""
    return _unit_length(match) if match.is_float_of_full_rank("x") else None


def _is_shape_of_x(match: Match) -> bool:
    if (shape := match.constant("shape")) is not None:
        return tuple(shape.tolist()) == match.graph.values[match["x"]].shape
    source = match.graph.producers.get(match["shape"])
    if source is None or (source.op, source.inputs) != ("Shape", (match["x"],)):
        return False
    return not source.attributes.get("start") and "end" not in source.attributes
