"""The two MatMuls of attention, and the Softmax between them."""

from __future__ import annotations

from collections.abc import Sequence

from qnn_ep.compiler.quantize.conversions import convert
from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, Pattern, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.ir.chips import TILE_DEPTH, chip
from qnn_ep.ir.encodings import UINT8, Grid
from qnn_ep.ir.graph import Node, is_move
from qnn_ep.ir.ops import Layout

# Outside these bounds the compiler's cycle estimate shows no gain.
_SLOW_8_BIT_WIDTHS, _WIDEST_BATCH = range(64, 256), 192
_TOKENS, _LEAST_8_BIT_TOKENS = range(64, 2049), 128
_TOKENS_OF_ODD_HEADS = range(1024, 1 << 20)
_MOST_HEADS = 32  # Each head adds its own nodes, and so to the time to compile.
_LONGEST_CHAIN = 10  # Scaling, masks and their conversions take fewer nodes.
_BY_TOKEN = (0, 2, 1, 3)  # Swaps heads and tokens.


def _on_last_axis(node: Node) -> bool:
    return bool(node.params["axis"] == node.output.rank - 1)


_TRANSPOSE = Pattern(Op.Transpose, name="move", where=is_move, only_use=True)
_FLATTEN = Pattern(Op.Reshape, "x", where=is_move, only_use=True)
_SOFTMAX = Pattern(Op.Softmax, _FLATTEN, name="softmax", where=_on_last_axis, only_use=True)


@rule(
    Pattern(Op.Convert, Pattern((Op.Reshape, Op.Transpose), where=is_move, only_use=True)),
    stage=OPTIMIZE, part_of="transposed_keys",
)  # fmt: skip
def convert_before_moves(b: Editor, node: Node) -> Outputs:
    """A MatMul's operand is converted first, so that its Transpose is next to the MatMul."""

    def converted(x: Tensor) -> Tensor:
        like, move = node.output.like(x.shape), b.sole_producer(x)
        if move and is_move(move):
            return b.remake(move, [converted(move.inputs[0])], like)
        return b.remake(node, [x], like)

    is_operand = any(reader.op in (Op.MatMul, Op.Transpose) for reader in b.readers(node.output))
    return converted(node.inputs[0]) if is_operand and max(node.output.shape) > TILE_DEPTH else None


@rule(
    Pattern(Op.MatMul, "x", _TRANSPOSE), stage=OPTIMIZE, tuned=True,
    condition="The operand comes from a Transpose that moves its last axis, and has over 32 "
    "columns.",
)  # fmt: skip
def transposed_keys(b: Editor, node: Node, x: Tensor, move: Node) -> Outputs:
    """Lets a matrix product transpose its second operand itself."""
    keys, last = move.output, move.output.rank - 1
    if node.params.get("transpose_in1") or move.params["perm"][-2] != last:
        return None
    if keys.shape[-1] <= TILE_DEPTH:
        return None
    rows = b.permute(keys, (*range(last - 1), last, last - 1))
    return b.remake(node, [x, rows, *node.inputs[2:]], node.output, transpose_in1=True)


@rule(
    Pattern(Op.Reshape, _SOFTMAX, where=is_move), stage=OPTIMIZE, tuned=True,
    condition="They undo each other, and keep the last axis.",
)  # fmt: skip
def softmax_in_place(b: Editor, restore: Node, x: Tensor, softmax: Node) -> Outputs:
    """Drops the Reshapes around a Softmax."""
    if x.shape != restore.output.shape or x.shape[-1:] != softmax.output.shape[-1:]:
        return None
    b.origin = softmax.origin
    return b.remake(softmax, [x], restore.output, axis=x.rank - 1)


@rule(
    Op.Softmax, stage=OPTIMIZE, tuned=True, when=lambda target: chip(target.soc).slow_8_bit_softmax,
    condition="SoC 43, 52, 60, 66 or 77; rows of 64 to 192 elements (255 in a single matrix), and "
    "at least as many rows.",
)  # fmt: skip
def wide_softmax(b: Editor, node: Node) -> Outputs:
    """Computes an 8-bit Softmax in 16 bits."""
    x, y = node.inputs[0], node.output
    width = x.shape[-1]
    if (x.dtype, y.dtype) != (UINT8, UINT8) or width not in _SLOW_8_BIT_WIDTHS:
        return None
    if x.size < width * width or (x.rank > 2 and width > _WIDEST_BATCH):
        return None
    wide = convert(b, x, Grid.of(x).widened())
    fractions = Grid(wide.dtype, 2.0**-16, 0).tensor(y.shape)
    return convert(b, b.remake(node, [wide], fractions), Grid.of(y))


@rule(
    Op.MatMul, stage=OPTIMIZE, tuned=True,
    condition="Batch 1, and up to 32 heads. With a size that 32 divides, 64 to 2,048 queries (from "
    "128 in 8 bits); with any other, from 1,024.",
)  # fmt: skip
def split_heads(b: Editor, mix: Node) -> Outputs:
    """Runs attention head by head, on columns of the projections, with no Transpose."""
    y = mix.output
    if y.rank != 4 or len(mix.inputs) != 2 or any(mix.params.values()):
        return None
    batch, heads, tokens, depth = y.shape
    if batch != 1 or not 1 < heads <= _MOST_HEADS:
        return None
    if tokens not in (_TOKENS_OF_ODD_HEADS if depth % TILE_DEPTH else _TOKENS):
        return None
    if y.dtype.itemsize == 1 and tokens < _LEAST_8_BIT_TOKENS:
        return None
    if not (found := _scores(b, mix.inputs[0])):
        return None
    product, chain = found
    queries, keys = product.inputs
    if not product.params.get("transpose_in1") or product.output.shape[:3] != y.shape[:3]:
        return None
    steps = [node for node in chain if not is_move(node)]
    flowing = {product.output, *(node.output for node in chain)}
    others = {x: _per_head(b, x, heads) for n in steps for x in n.inputs if x not in flowing}
    parts = []
    # One head after the other, since HTP keeps to this order, and the scores of all are large.
    for head, (q, k, v) in enumerate(
        zip(*(_heads(b, x, heads) for x in (queries, keys, mix.inputs[1])), strict=True)
    ):
        b.origin = product.origin
        scores = b.remake(product, [q, k], product.output.like((tokens, keys.shape[2])))
        for node in steps:
            b.origin = node.origin
            inputs = [scores if x in flowing else others[x][head] for x in node.inputs]
            params = {"axis": 1} if node.op is Op.Softmax else {}
            scores = b.remake(node, inputs, node.output.like(scores.shape), **params)
        b.origin = mix.origin
        parts.append(b.remake(mix, [scores, v], y.like((tokens, depth))))
    return b.transpose(b.reshape(b.concat(parts, 1), (1, tokens, heads, depth)), _BY_TOKEN)


def _scores(b: Editor, weights: Tensor) -> tuple[Node, list[Node]] | None:
    """The product of queries and keys, and the steps from there to `weights`.

    Each step treats every row on its own, and one of them is a Softmax.
    """
    chain: list[Node] = []
    node = b.sole_producer(weights)
    while node and len(chain) < _LONGEST_CHAIN:
        y = node.output
        if y.size != weights.size or y.shape[-1] != weights.shape[-1]:
            return None
        if node.op is Op.MatMul:
            plain = len(node.inputs) == 2 and not node.params.get("transpose_in0")
            is_attention = any(step.op is Op.Softmax for step in chain)
            return (node, chain[::-1]) if plain and is_attention else None
        is_rowwise = (
            (node.op is Op.Softmax and _on_last_axis(node))
            or (node.op is Op.Reshape and is_move(node))
            or (node.op.layout is Layout.ELEMENTWISE and y.shape == weights.shape)
            or (node.op.layout is Layout.ELEMENTWISE and len(node.inputs) == 1)
        )
        if not is_rowwise:
            return None
        chain.append(node)
        node = next((b.sole_producer(x) for x in node.inputs if x.size == y.size), None)
    return None


def _heads(b: Editor, x: Tensor, count: int) -> Sequence[Tensor]:
    """A matrix for each head, cut from the columns of the one that has a row for each token."""
    require(x.rank == 4 and x.shape[:2] == (1, count), "the heads share an operand")
    move = b.producers.get(x)
    by_token = move and is_move(move) and move.params.get("perm") == _BY_TOKEN
    require(bool(by_token), "the operand is not laid out by token")
    return b.split(b.reshape(b.permute(x, _BY_TOKEN), (x.shape[2], -1)), count, 1)


def _per_head(b: Editor, x: Tensor, count: int) -> Sequence[Tensor]:
    """A mask or the like, as each head sees it."""
    x = b.with_rank(x, 4)
    if x.shape[1] == 1:
        return [b.reshape(x, x.shape[2:])] * count
    require(not x.encoding or not x.is_constant, "a quantized constant differs between heads")
    return [b.reshape(b.slice(x, 1, head, head + 1), x.shape[2:]) for head in range(count)]
