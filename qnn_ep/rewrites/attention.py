"""The two products of attention, and the Softmax between them."""

from __future__ import annotations

from collections.abc import Sequence

from qnn_ep.lowering import Op, require
from qnn_ep.passes.conversions import convert
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.passes.rewrite import is_move
from qnn_ep.qnn.encodings import UINT8, Grid
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.ops import Layout
from qnn_ep.qnn.tensor import Tensor
from qnn_ep.rewrites.editor import Editor, edit
from qnn_ep.rewrites.views import DEPTH

_SLOW_8_BIT_WIDTHS, _WIDEST_BATCH = range(64, 256), 192
_ARCHITECTURE_73 = (43, 52, 60, 66, 77)  # The SoCs whose 8-bit Softmax is the slower one.
_TOKENS, _LEAST_8_BIT_TOKENS = range(64, 1025), 128
_MOST_HEADS = 32
_LONGEST_CHAIN = 10
_BY_TOKEN = (0, 2, 1, 3)  # Swaps heads and tokens.


def transposed_keys(graph: Graph, legalizer: Legalizer) -> Graph:
    def change(b: Editor, node: Node) -> Tensor | None:
        x, keys, *bias = node.inputs
        move = b.sole_producer(keys, Op.Transpose)
        if node.params.get("transpose_in1") or not move or not is_move(move):
            return None
        last = keys.rank - 1
        if move.params["perm"][-2] != last or keys.shape[-1] <= DEPTH:
            return None
        rows = b.permute(keys, (*range(last - 1), last, last - 1))
        return b.remake(node, [x, rows, *bias], node.output, transpose_in1=True)

    return edit(_converted_before_moving(graph, legalizer), legalizer, (Op.MatMul,), change)


def _converted_before_moving(graph: Graph, legalizer: Legalizer) -> Graph:
    """A product's operand is converted first, so that its Transpose is next to the product."""
    operands = {
        x for node in graph.nodes if node.op in (Op.MatMul, Op.Transpose) for x in node.inputs
    }

    def converted(b: Editor, node: Node, x: Tensor) -> Tensor:
        like, move = node.output.like(x.shape), b.sole_producer(x)
        if move and is_move(move):
            return b.remake(move, [converted(b, node, move.inputs[0])], like)
        return b.remake(node, [x], like)

    def change(b: Editor, node: Node) -> Tensor | None:
        move = b.sole_producer(node.inputs[0])
        if node.output not in operands or not move or not is_move(move):
            return None
        if max(node.output.shape) <= DEPTH:
            return None
        return converted(b, node, node.inputs[0])

    return edit(graph, legalizer, (Op.Convert,), change)


def softmax_in_place(graph: Graph, legalizer: Legalizer) -> Graph:
    def change(b: Editor, back: Node) -> Tensor | None:
        softmax = b.sole_producer(back.inputs[0], Op.Softmax)
        flatten = softmax and b.sole_producer(softmax.inputs[0], Op.Reshape)
        if not (softmax and flatten and is_move(flatten) and is_move(back)):
            return None
        x, rows = flatten.inputs[0], softmax.output
        same_rows = x.shape[-1:] == rows.shape[-1:] and softmax.params["axis"] == rows.rank - 1
        if not same_rows or x.shape != back.output.shape:
            return None
        b.origin = softmax.origin
        return b.remake(softmax, [x], back.output, axis=x.rank - 1)

    return edit(graph, legalizer, (Op.Reshape,), change)


def wide_softmax(graph: Graph, legalizer: Legalizer) -> Graph:
    if legalizer.target.soc not in _ARCHITECTURE_73:
        return graph

    def change(b: Editor, node: Node) -> Tensor | None:
        x, y = node.inputs[0], node.output
        width = x.shape[-1]
        if (x.dtype, y.dtype) != (UINT8, UINT8) or width not in _SLOW_8_BIT_WIDTHS:
            return None
        if x.size < width * width or (x.rank > 2 and width > _WIDEST_BATCH):
            return None
        wide = convert(b, x, Grid.of(x).widened())
        fractions = Grid(wide.dtype, 2.0**-16, 0).tensor(y.shape)
        return convert(b, b.remake(node, [wide], fractions), Grid.of(y))

    return edit(graph, legalizer, (Op.Softmax,), change)


def split_heads(graph: Graph, legalizer: Legalizer) -> Graph:
    def change(b: Editor, mix: Node) -> Tensor | None:
        y = mix.output
        if y.rank != 4 or len(mix.inputs) != 2 or any(mix.params.values()):
            return None
        batch, heads, tokens, depth = y.shape
        if batch != 1 or not 1 < heads <= _MOST_HEADS or tokens not in _TOKENS or depth % DEPTH:
            return None
        if y.dtype.itemsize == 1 and tokens < _LEAST_8_BIT_TOKENS:
            return None
        if not (found := _scores(b, mix.inputs[0])):
            return None
        product, chain = found
        queries, keys = product.inputs
        if not product.params.get("transpose_in1") or product.output.shape[:3] != y.shape[:3]:
            return None
        scores = [
            b.remake(product, pair, product.output.like((tokens, keys.shape[2])))
            for pair in zip(_heads(b, queries, heads), _heads(b, keys, heads), strict=True)
        ]
        previous = product.output
        for node in chain:
            b.origin = node.origin
            columns = [scores if x is previous else _per_head(b, x, heads) for x in node.inputs]
            params = {"axis": 1} if node.op is Op.Softmax else {}
            like = node.output.like(scores[0].shape)
            if not is_move(node):
                scores = [b.remake(node, row, like, **params) for row in zip(*columns, strict=True)]
            previous = node.output
        b.origin = mix.origin
        parts = [
            b.remake(mix, pair, y.like((tokens, depth)))
            for pair in zip(scores, _heads(b, mix.inputs[1], heads), strict=True)
        ]
        return b.transpose(b.reshape(b.concat(parts, 1), (1, tokens, heads, depth)), _BY_TOKEN)

    return edit(graph, legalizer, (Op.MatMul,), change)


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
            (node.op is Op.Softmax and node.params["axis"] == y.rank - 1)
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
