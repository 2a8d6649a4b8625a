"""One table of quantized cases for all op families.

Each takes a `Quantized` model and three sizes, adds its nodes, and returns their outputs.
"""

import numpy as np

MS = {"domain": "com.microsoft"}


def unary(op, *operands, **attributes):
    return lambda m, c, h, w: m.node(op, m.x(1, c, h, w), *operands, **attributes)


def on_positives(op, *operands):
    return lambda m, c, h, w: m.node(op, m.positive(1, c, h, w), *operands)


def binary(op):
    return lambda m, c, h, w: m.node(op, m.x(1, c, h, w), m.x(values=3 * m.normal(1, c, h, w)))


def with_constant(op):
    return lambda m, c, h, w: m.node(op, m.x(2, c, h, w), m.c(m.normal(c, 1, 1)))


def conv(op="Conv", kernel=(3, 3), group=1, then=None, bias=1.0, weights=None, **attributes):
    """`group` 0 is depthwise. `bias` multiplies the bias's scale, and None leaves it out."""

    def build(m, c, h, w):
        groups = group or c
        inner, outer = (c, 5) if group else (1, 1)
        x = m.x(1, inner * groups, *(3, h + 4, w + 4)[-len(kernel) :])
        shape = (outer * groups, inner) if op == "Conv" else (inner * groups, outer)
        k = m.w(*shape, *kernel, **(weights or {}))
        offsets = None if bias is None else m.bias(outer * groups, x, k, bias)
        y = m.node(op, x, k, *filter(None, [offsets]), group=groups, **attributes)
        return then(m, y) if then else y

    return build


def dead_channel(depthwise):
    """Folding a batch norm can leave a channel with next to no weights."""

    def build(m, c, h, w):
        values = m.normal(c, 1 if depthwise else c, 3, 3)
        values[0] *= 1e-6
        x, k = m.x(1, c, h + 2, w + 2), m.w(values=values, axis=0)
        return m.Conv(x, k, m.bias(c, x, k), group=c if depthwise else 1)

    return build


def matmul(**weights):
    return lambda m, c, h, w: m.MatMul(m.x(2, h, 8 * c), m.w(8 * c, w, **weights))


def gemm(weights, **attributes):
    def build(m, c, h, w):
        x, k = m.x(h, 8 * c), m.w(w, 8 * c, **weights)
        return m.Gemm(x, k, m.bias(w, x, k), transB=1, **attributes)

    return build


def norm(op, axis, gain=None, bias=True, **attributes):
    def build(m, c, h, w):
        shape = 1, 2 * c, h + 2, 8 * w
        x = m.x(*shape)
        values = 1 + m.normal(shape[axis]) / 3
        g = m.w(values=values, **(gain or {"dtype": "uint8", "symmetric": False}))
        return m.node(op, x, g, *([m.bias(shape[axis], x, g)] if bias else []), **attributes)

    return build


def batch_norm(m, c, h, w):
    gain, variance = m.w(c, axis=0), m.rng.uniform(0.5, 2, c).astype("f4")
    return m.BatchNormalization(m.x(1, c, h, w), gain, m.normal(c), m.normal(c), variance)


def rms_norm(m, c, h, w):
    m.opset = 23
    return norm("RMSNormalization", 3, bias=False)(m, c, h, w)


def compare(op):
    def build(m, c, h, w):
        encoding = np.float32(0.05), m.dtype.type(100)
        return m.node(op, *(m.x(1, c, h, w, encoding=encoding) for _ in range(2)))

    return build


def top_k(m, c, h, w):
    distinct = m.rng.permuted(np.tile(np.linspace(-1, 2, 20), (c, h, 1)), axis=-1)
    return m.TopK(m.x(values=distinct), [3], outputs=2)


def indices(m, size, *shape):
    return m.input(m.rng.integers(0, size, shape))


def resize(mode, scale=2.0, **attributes):
    return unary("Resize", None, [1.0, 1.0, scale, scale], mode=mode, **attributes)


PER_CHANNEL, ASYMMETRIC = {"axis": 0}, {"dtype": "uint8", "symmetric": False}
WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2]}
PADDED = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
PADS = [0, 0, 1, 1, 0, 0, 1, 0]
FUNCTIONS = (
    "Abs", "Atan", "Ceil", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish",
    "LeakyRelu", "Mish", "Neg", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus",
    "Softsign", "Tanh",
)  # fmt: skip

CASES = {
    # Convolutions
    "conv": conv(pads=[1, 1, 1, 1]),
    "conv_no_bias": conv(bias=None, weights=PER_CHANNEL),
    "conv_per_channel": conv(weights=PER_CHANNEL, strides=[2, 2], pads=[1, 1, 1, 1]),
    "conv_bias_scale": conv(weights=PER_CHANNEL, bias=7.0),
    "conv_asymmetric": conv(weights=ASYMMETRIC, pads=[1, 0, 0, 1]),
    "conv_asymmetric_per_channel": conv(weights=ASYMMETRIC | PER_CHANNEL),
    "conv_int4": conv(weights={"bits": 4, "axis": 0}),
    "conv_int16": conv(weights={"dtype": "int16"}),
    "conv_dilated": conv(dilations=[2, 2]),
    "conv_grouped": conv(group=2, weights=PER_CHANNEL),
    "conv_depthwise": conv(group=0, weights=PER_CHANNEL, pads=[1, 1, 1, 1]),
    "conv_depthwise_strided": conv(kernel=(5, 5), group=0, weights=ASYMMETRIC, strides=[2, 2]),
    "conv_depthwise_1x1": conv(kernel=(1, 1), group=0),
    "conv_1x1": conv(kernel=(1, 1), weights=PER_CHANNEL),
    "conv_dead_channel": dead_channel(depthwise=False),
    "conv_depthwise_dead_channel": dead_channel(depthwise=True),
    "conv_1d": conv(kernel=(3,), weights=PER_CHANNEL),
    "conv_3d": conv(kernel=(2, 3, 3), weights=PER_CHANNEL),
    "conv_relu": conv(then=lambda m, y: m.Relu(y)),
    "conv_clip": conv(then=lambda m, y: m.Clip(y, -1.0, 6.0)),
    "conv_live_weights": lambda m, c, h, w: m.Conv(m.x(1, c, h + 2, w + 2), m.x(4, c, 3, 3)),
    "conv_transpose": conv("ConvTranspose", strides=[2, 2]),
    "conv_transpose_per_channel": conv(
        "ConvTranspose", (2, 2), weights={"axis": 1}, strides=[2, 2]
    ),
    "conv_transpose_grouped": conv("ConvTranspose", group=2, strides=[2, 2]),
    "conv_transpose_padded": conv(
        "ConvTranspose", strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]
    ),
    # Matrix products
    "matmul": matmul(),
    "matmul_per_channel": matmul(axis=1),
    "matmul_per_row": matmul(axis=0),
    "matmul_asymmetric": matmul(**ASYMMETRIC),
    "matmul_int4": matmul(bits=4),
    "matmul_uint4": matmul(bits=4, axis=1, **ASYMMETRIC),
    "matmul_uint16": matmul(dtype="uint16", symmetric=False),
    "matmul_live": lambda m, c, h, w: m.MatMul(m.x(1, 2, h, 8 * c), m.x(1, 2, 8 * c, w)),
    "matmul_batched_weights": lambda m, c, h, w: m.MatMul(
        m.x(2, h, 8 * c), m.w(2, 8 * c, w, axis=2)
    ),
    "matmul_weights_first": lambda m, c, h, w: m.MatMul(m.w(h, 8 * c), m.x(2, 8 * c, w)),
    "matmul_add": lambda m, c, h, w: m.Add(matmul()(m, c, h, w), m.normal(w)),
    "gemm": gemm(PER_CHANNEL),
    "gemm_asymmetric": gemm(ASYMMETRIC),
    "gemm_alpha_beta": gemm({}, alpha=0.5, beta=2.0),
    "einsum": lambda m, c, h, w: m.Einsum(
        m.x(2, h, 8 * c), m.x(2, w, 8 * c), equation="bik,bjk->bij"
    ),
    # Pooling and resizing
    "max_pool": unary("MaxPool", **WINDOW),
    "max_pool_padded": unary("MaxPool", **PADDED),
    "max_pool_ceil": unary("MaxPool", ceil_mode=1, **WINDOW),
    "average_pool": unary("AveragePool", **WINDOW),
    "average_pool_padded": unary("AveragePool", **PADDED),
    "average_pool_counting_pads": unary("AveragePool", count_include_pad=1, **PADDED),
    "average_pool_ceil": unary("AveragePool", ceil_mode=1, **WINDOW),
    "global_average_pool": unary("GlobalAveragePool"),
    "global_max_pool": unary("GlobalMaxPool"),
    "resize_nearest": resize(
        "nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    "resize_nearest_fraction": resize("nearest", 1.5),
    "resize_linear": resize("linear"),
    "resize_linear_corners": resize("linear", coordinate_transformation_mode="align_corners"),
    "resize_cubic": resize("cubic"),
    # Normalization
    "batch_norm": batch_norm,
    "layer_norm": norm("LayerNormalization", 3),
    "layer_norm_signed_gain": norm("LayerNormalization", 3, {"dtype": "int8"}, bias=False),
    "layer_norm_wide_gain": norm("LayerNormalization", 3, {"dtype": "uint16", "symmetric": False}),
    "instance_norm": norm("InstanceNormalization", 1),
    "group_norm": norm("GroupNormalization", 1, num_groups=2),
    "rms_norm": rms_norm,
    "lp_norm": unary("LpNormalization"),
    "lrn": unary("LRN", size=3),
    "softmax": unary("Softmax"),
    "softmax_channels": unary("Softmax", axis=1),
    "log_softmax": unary("LogSoftmax"),
    # Functions of one value
    **{op.lower(): unary(op) for op in FUNCTIONS},
    **{op.lower(): on_positives(op) for op in ("Log", "Reciprocal", "Sqrt")},
    "clip": unary("Clip", -0.5, 1.0),
    "quick_gelu": unary("QuickGelu", **MS),
    "square": lambda m, c, h, w: m.Pow(m.x(c, h, w), m.c(2.0)),
    "prelu": lambda m, c, h, w: m.PRelu(m.x(1, c, h, w), m.c(m.normal(c, 1, 1) / 4)),
    # Arithmetic
    **{op.lower(): binary(op) for op in ("Add", "Sub", "Mul", "Max", "Min")},
    **{f"{op.lower()}_constant": with_constant(op) for op in ("Add", "Sub", "Mul", "Max")},
    "add_float": lambda m, c, h, w: m.Add(m.x(c, h, w), m.normal(w)),
    "mul_scalar": unary("Mul", -0.3),
    "mul_gate": lambda m, c, h, w: m.Mul(m.x(1, c, h, w), m.x(1, c, 1, 1)),
    "div": lambda m, c, h, w: m.Div(m.x(c, h, w), m.positive(c, h, w)),
    "div_scalar": lambda m, c, h, w: m.Div(m.x(c, h, w), m.c(8.0)),
    "sum_of_three": lambda m, c, h, w: m.Sum(*(m.x(c, h, w) for _ in range(3))),
    "mean_of_two": binary("Mean"),
    "where": lambda m, c, h, w: m.Where(m.input(m.normal(c, h, w) > 0), m.x(c, h, w), m.x(h, w)),
    # Reductions
    **{
        f"reduce_{kind.lower()}": unary(f"Reduce{kind}", [2, 3])
        for kind in ("Max", "Min", "Mean", "Sum", "L2")
    },
    "reduce_mean_last": unary("ReduceMean", [-1], keepdims=0),
    "cumulative_sum": unary("CumSum", 3),
    # Flags and indices
    "less": compare("Less"),
    "equal": compare("Equal"),
    "greater_than_constant": unary("Greater", 0.3),
    "less_than_constant": unary("Less", -0.3),
    "arg_max": unary("ArgMax", axis=1),
    "arg_min": unary("ArgMin", axis=3, keepdims=0),
    "top_k": top_k,
    # Movement
    "requantize": lambda m, c, h, w: m.x(c, h, w),
    "reshape": unary("Reshape", [-1]),
    "transpose": unary("Transpose", perm=[0, 3, 1, 2]),
    "transpose_rank6": lambda m, c, h, w: m.Transpose(
        m.x(2, 2, h, 2, w, c), perm=[0, 1, 3, 2, 4, 5]
    ),
    "slice": unary("Slice", [1, -1], [99, -99], [2, 3], [1, -1]),
    "split": unary("Split", axis=3, num_outputs=2, outputs=2),
    "concat": lambda m, c, h, w: m.Concat(m.x(1, c, h, w), m.positive(1, 3, h, w), axis=1),
    "concat_constant": lambda m, c, h, w: m.Concat(m.c(m.normal(1, 1, w)), m.x(1, h, w), axis=1),
    "expand": lambda m, c, h, w: m.Expand(m.x(c, 1, w), [2, c, h, w]),
    "tile": unary("Tile", [1, 2, 1, 2]),
    "depth_to_space": lambda m, c, h, w: m.DepthToSpace(
        m.x(1, 4 * c, h, w), blocksize=2, mode="CRD"
    ),
    "space_to_depth": lambda m, c, h, w: m.SpaceToDepth(m.x(1, c, 2 * h, 2 * w), blocksize=2),
    "pad_zero": unary("Pad", PADS),
    "pad_value": unary("Pad", PADS, 5.0),
    "pad_reflect": unary("Pad", PADS, mode="reflect"),
    "pad_edge": lambda m, c, h, w: m.Pad(m.x(1, c, w), [0, 0, 2, 0, 0, 1], mode="edge"),
    "gather": lambda m, c, h, w: m.Gather(m.x(c, h, w), indices(m, h, 3), axis=1),
    "gather_table": lambda m, c, h, w: m.Gather(m.w(50, 8 * c), indices(m, 50, h, w)),
    "gather_table_per_row": lambda m, c, h, w: m.Gather(m.w(50, 8 * c, axis=0), indices(m, 50, w)),
    "gather_elements": lambda m, c, h, w: m.GatherElements(m.x(h, w), indices(m, w, h, 3), axis=1),
    "gather_nd": lambda m, c, h, w: m.GatherND(m.x(c, h, w), indices(m, 2, 3, 2)),
    "scatter_nd": lambda m, c, h, w: m.ScatterND(m.x(h, w), [[1]], m.positive(1, w)),
    "trilu": unary("Trilu"),
}
