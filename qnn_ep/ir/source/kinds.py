"""The kinds of ONNX operators, of ONNX's domain or ONNX Runtime's."""

from __future__ import annotations


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Two float operands, of which the second is usually the weights. These are what gets quantized.
PRODUCTS = _ops("Conv ConvTranspose Gemm MatMul")
# Every operator that holds such a product, in whatever form.
LAYERS = PRODUCTS | _ops(
    "Attention ConvInteger DeformConv DynamicQuantizeLSTM DynamicQuantizeMatMul Einsum FusedConv "
    "FusedGemm FusedMatMul GroupQueryAttention GRU LSTM MatMulInteger MatMulIntegerToFloat "
    "MatMulNBits MultiHeadAttention QAttention QGemm QLinearConv QLinearMatMul RNN TransposeMatMul"
)
READS_ONLY_SHAPES = _ops("Shape Size")
RANDOM = _ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
# Their results hold only elements of their first operand.
MOVES = _ops(
    "DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape Slice "
    "SpaceToDepth Split Squeeze Tile Transpose Unsqueeze"
)
