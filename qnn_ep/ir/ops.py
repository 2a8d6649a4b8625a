"""The table of QNN ops: their parameters, and how each treats shapes and layouts."""

from __future__ import annotations

from enum import Enum, Flag, auto
from typing import Any

import numpy as np

from qnn_ep.ir.tensor import DType

U32, I32, F32, FLAG = np.dtype("u4"), np.dtype("i4"), np.dtype("f4"), np.dtype(bool)
LIKE_INPUT = None  # The parameter has the stored type of the op's first input.
HARD_SIGMOID = 2  # An `operation` of ElementWiseNeuron.
# The parameters of a Conv2d that stands for a matrix product.
POINTWISE: dict[str, Any] = {
    "stride": (1, 1),
    "pad_amount": ((0, 0), (0, 0)),
    "dilation": (1, 1),
    "group": 1,
}


class Layout(Enum):
    FIXED = auto()  # Needs its operands in one order of axes.
    ELEMENTWISE = auto()  # Broadcasts its operands, in any order of axes.
    AXES = auto()  # Works in any order, once the parameters that name axes are rewritten.


class Trait(Flag):
    NONE = 0
    CONTRACTION = auto()  # Sums products of its first two inputs: a MatMul or any convolution.
    CONVOLUTION = auto()  # Not a transposed one.
    WINDOW = auto()  # Moves a window over an image: a pool or any convolution.
    NORM = auto()  # Has a scale and a bias.
    ORDERING = auto()  # Less, Greater and the like.
    ROUNDING = auto()  # To a whole number.


class OpDef:
    """A QNN op. The keywords give each parameter's type; a sequence becomes a tensor of it."""

    __slots__ = ("layout", "name", "package", "params", "predicate", "traits")

    def __init__(
        self,
        layout: Layout = Layout.FIXED,
        traits: Trait = Trait.NONE,
        /,
        *,
        name: str = "",
        package: str = "qti.aisw",
        predicate: bool = False,
        **params: DType | None,
    ) -> None:
        self.name, self.package, self.layout, self.params = name, package, layout, params
        self.traits = traits
        self.predicate = predicate  # The result is boolean.

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name

    def __repr__(self) -> str:
        return f"Op.{self.name}"


def _each(traits: Trait = Trait.NONE, /, **params: DType) -> OpDef:
    return OpDef(Layout.ELEMENTWISE, traits, **params)  # type: ignore[arg-type]


def _test(traits: Trait = Trait.NONE, /, **params: DType) -> OpDef:
    return OpDef(Layout.ELEMENTWISE, traits, predicate=True, **params)  # type: ignore[arg-type]


def _window(traits: Trait = Trait.NONE, /, **params: DType) -> OpDef:
    traits |= Trait.WINDOW
    return OpDef(Layout.FIXED, traits, stride=U32, pad_amount=U32, **params)  # type: ignore[arg-type]


def _reduce() -> OpDef:
    return OpDef(Layout.AXES, axes=U32, keep_dims=FLAG)


class Op:
    # Arithmetic
    ElementWiseAbs = _each()
    ElementWiseAdd = _each()
    ElementWiseAsin = _each()
    ElementWiseAtan = _each()
    ElementWiseCeil = _each(Trait.ROUNDING)
    ElementWiseCos = _each()
    ElementWiseDivide = _each()
    ElementWiseExp = _each()
    ElementWiseFloor = _each(Trait.ROUNDING)
    ElementWiseFloorDiv = _each()
    ElementWiseFmod = _each()
    ElementWiseLog = _each()
    ElementWiseMaximum = _each()
    ElementWiseMinimum = _each()
    ElementWiseMod = _each()
    ElementWiseMultiply = _each()
    ElementWiseNeg = _each()
    ElementWisePower = _each()
    ElementWiseRound = _each(Trait.ROUNDING)
    ElementWiseRsqrt = _each()
    ElementWiseSign = _each()
    ElementWiseSin = _each()
    ElementWiseSquareRoot = _each()
    ElementWiseSquaredDifference = _each()
    ElementWiseSubtract = _each()
    ElementWiseBinary = _each(operation=U32)
    ElementWiseUnary = _each(operation=U32)

    # The same QNN ops, for operands that are known to stay clear of their faults. The rules that
    # work around those faults produce these, and leave them alone.
    BoundedAtan = OpDef(Layout.ELEMENTWISE, name="ElementWiseAtan")
    BoundedCos = OpDef(Layout.ELEMENTWISE, name="ElementWiseCos")
    BoundedDivide = OpDef(Layout.ELEMENTWISE, name="ElementWiseDivide")  # By 2**-14 to 2**14.
    BoundedExp = OpDef(Layout.ELEMENTWISE, name="ElementWiseExp")
    BoundedPower = OpDef(Layout.ELEMENTWISE, name="ElementWisePower")
    BoundedSin = OpDef(Layout.ELEMENTWISE, name="ElementWiseSin")
    UnorderedTopK = OpDef(name="TopK", k=U32, largest=FLAG)  # Ties come in any order.

    # Logic
    ElementWiseAnd = _test()
    ElementWiseEqual = _test()
    ElementWiseGreater = _test(Trait.ORDERING)
    ElementWiseGreaterEqual = _test(Trait.ORDERING)
    ElementWiseLess = _test(Trait.ORDERING)
    ElementWiseLessEqual = _test(Trait.ORDERING)
    ElementWiseNot = _test()
    ElementWiseNotEqual = _test()
    ElementWiseOr = _test()
    ElementWiseXor = _test()
    IsInf = _test(detect_negative=FLAG, detect_positive=FLAG)
    IsNan = _test()
    ElementWiseSelect = _each()

    # Activations
    ElementWiseNeuron = _each(
        operation=U32, alpha=F32, beta=F32, min_value=F32, max_value=F32, threshold=F32
    )
    Elu = _each(alpha=F32)
    Gelu = _each()
    HardSwish = _each()
    Prelu = _each()
    Relu = _each()
    ReluMinMax = _each(min_value=F32, max_value=F32)
    Sigmoid = _each()
    Tanh = _each()
    LogSoftmax = OpDef(axis=U32, beta=F32)
    BoundedLogSoftmax = OpDef(name="LogSoftmax", axis=U32)  # Of numbers that lie close together.
    Softmax = OpDef(axis=U32, beta=F32)

    # Types
    Cast = _each()
    Convert = _each()
    Dequantize = _each()
    Quantize = _each()

    # Movement
    ChannelShuffle = OpDef(num_groups=U32, axis=U32)
    Concat = OpDef(Layout.AXES, axis=U32)
    DepthToSpace = OpDef(block_size=U32, mode=U32)
    Pad = OpDef(Layout.AXES, scheme=U32, pad_amount=U32, pad_constant_value=LIKE_INPUT)
    # On a quantized tensor, the value to pad with stays real.
    QuantizedPad = OpDef(
        Layout.AXES, name="Pad", scheme=U32, pad_amount=U32, pad_constant_value=F32
    )
    Reshape = OpDef()
    SpaceToDepth = OpDef(block_size=U32, mode=U32)
    Split = OpDef(Layout.AXES, axis=U32, split_index=U32)
    StridedSlice = OpDef(Layout.AXES, ranges=I32)
    Tile = OpDef(Layout.AXES, multiples=U32)
    Transpose = OpDef(perm=U32)

    # Indexing
    Gather = OpDef(axis=I32)
    GatherElements = OpDef(axis=U32)
    GatherNd = OpDef(batch_dims=U32)
    NonZero = OpDef()
    OneHot = OpDef(depth=U32, axis=U32, on_value=F32, off_value=F32)
    ScatterElements = OpDef(axis=U32, reduction=U32)
    ScatterNd = OpDef(reduction=U32)

    # Reductions
    Argmax = OpDef(axis=U32, keep_dims=FLAG)
    Argmin = OpDef(axis=U32, keep_dims=FLAG)
    CumulativeSum = OpDef(axis=U32, exclusive=FLAG, reverse=FLAG)
    ReduceMax = _reduce()
    ReduceMean = _reduce()
    ReduceMin = _reduce()
    ReduceProd = _reduce()
    ReduceSum = _reduce()
    ReduceSumSquare = _reduce()
    TopK = OpDef(k=U32, largest=FLAG)

    # Contractions
    Conv2d = _window(Trait.CONTRACTION | Trait.CONVOLUTION, group=U32, dilation=U32)
    Conv3d = _window(Trait.CONTRACTION | Trait.CONVOLUTION, group=U32, dilation=U32)
    DepthWiseConv2d = _window(Trait.CONTRACTION | Trait.CONVOLUTION, dilation=U32)
    FullyConnected = OpDef(Layout.FIXED, Trait.CONTRACTION, keep_dims=FLAG)
    MatMul = OpDef(Layout.FIXED, Trait.CONTRACTION, transpose_in0=FLAG, transpose_in1=FLAG)
    TransposeConv2d = _window(Trait.CONTRACTION, group=U32, output_padding=U32)
    TransposeConv3d = _window(Trait.CONTRACTION, group=U32, dilation=U32, output_padding=U32)

    # Pooling and sampling
    GridSample = OpDef(align_corners=FLAG, mode=U32, padding_mode=U32)
    L2Pool2d = _window(filter_size=U32)
    PoolAvg2d = _window(filter_size=U32, count_pad_for_edges=FLAG, rounding_mode=U32)
    PoolAvg3d = _window(filter_size=U32, count_pad_for_edges=FLAG, rounding_mode=U32)
    PoolMax2d = _window(filter_size=U32, rounding_mode=U32)
    PoolMax3d = _window(filter_size=U32, rounding_mode=U32)
    Resize = OpDef(
        exclude_outside=FLAG,
        transformation_mode=U32,
        interpolation_mode=U32,
        nearest_mode=U32,
        cubic_coeff=F32,
    )
    ResizeBilinear = OpDef(align_corners=FLAG, half_pixel_centers=FLAG, antialias=FLAG)
    ResizeNearestNeighbor = OpDef(align_corners=FLAG, half_pixel_centers=FLAG)
    RoiAlign = OpDef(
        img_size_ratio=F32,
        num_samples_y=I32,
        num_samples_x=I32,
        aligned=FLAG,
        allow_invalid_roi=FLAG,
    )
    RoiPooling = OpDef(img_size_ratio=F32)
    NonMaxSuppression = OpDef(iou_threshold=F32, score_threshold=F32, max_boxes_selected=U32)

    # Normalization
    Batchnorm = OpDef(Layout.FIXED, Trait.NORM)
    GroupNorm = OpDef(Layout.FIXED, Trait.NORM, epsilon=F32, group=U32)
    InstanceNorm = OpDef(
        Layout.FIXED, Trait.NORM, epsilon=F32, mode=U32, normalize_variance=FLAG, region=U32
    )
    L2Norm = OpDef(axis=U32, axes=U32, epsilon=F32)
    LayerNorm = OpDef(Layout.FIXED, Trait.NORM, epsilon=F32, axes=U32)
    Lrn = OpDef(alpha=F32, beta=F32, bias=F32, radius=I32, region=U32)
    RmsNorm = OpDef(Layout.FIXED, Trait.NORM, epsilon=F32, axes=U32)


def _ops_with(trait: Trait) -> tuple[OpDef, ...]:
    return tuple(op for op in vars(Op).values() if isinstance(op, OpDef) and trait in op.traits)


CONTRACTIONS, CONVOLUTIONS = _ops_with(Trait.CONTRACTION), _ops_with(Trait.CONVOLUTION)
WINDOWS, NORMS = _ops_with(Trait.WINDOW), _ops_with(Trait.NORM)
ORDERINGS, ROUNDINGS = _ops_with(Trait.ORDERING), _ops_with(Trait.ROUNDING)
PADS = (Op.Pad, Op.QuantizedPad)
