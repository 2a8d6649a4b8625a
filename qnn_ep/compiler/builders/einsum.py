"""Einsum, as transposes, sums and batched matrix products."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from qnn_ep.compiler.builders.matmul import matmul
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import multiply, reduced, require_float


class _Term(NamedTuple):
    """A tensor with a distinct label for each axis. Axes of size 1 have been dropped."""

    tensor: Tensor
    labels: list[str]


def _labels(text: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end, which is how they broadcast."""
    head, dots, tail = text.partition("...")
    hidden = rank - len(head) - len(tail)
    require(hidden >= 0 if dots else hidden == 0, f"'{text}' does not fit rank {rank}")
    return [*head, *map(str, range(-hidden, 0)), *tail]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(len(texts) == len(operands), "the equation does not fit the inputs")
    inputs = [_labels(text, x.rank) for text, x in zip(texts, operands, strict=True)]
    used = [label for labels in inputs for label in labels]
    hidden = len({label for label in used if not label.isalpha()})
    if not arrow:
        right = "..." + "".join(sorted(x for x in used if x.isalpha() and used.count(x) == 1))
    output = _labels(right, len(right) + (hidden - 3 if "..." in right else 0))
    distinct = len(set(output)) == len(output)
    require(distinct and set(output) <= set(used), "the equation's output is not valid")
    return inputs, output


def _arranged(b: Emitter, term: _Term, *groups: Sequence[str]) -> Tensor:
    """One axis for each group of labels."""
    order = [[term.labels.index(label) for label in group] for group in groups]
    moved = b.transpose(term.tensor, [axis for axes in order for axis in axes])
    return b.reshape(moved, [prod(term.tensor.shape[axis] for axis in axes) for axes in order])


def _term(b: Emitter, x: Tensor, labels: Sequence[str]) -> _Term:
    kept = [(label, size) for label, size in zip(labels, x.shape, strict=True) if size != 1]
    sizes = dict(kept)
    if len(sizes) < len(kept):  # A repeated label takes the diagonal.
        grid = dict(zip(sizes, np.indices(list(sizes.values())), strict=True))
        flat = np.ravel_multi_index([grid[label] for label, _ in kept], [n for _, n in kept])
        x = b.take(b.reshape(x, (-1,)), np.reshape(flat, -1), 0)
    return _Term(b.reshape(x, sizes.values()), list(sizes))


def _summed(b: Emitter, term: _Term, needed: Collection[str]) -> _Term:
    kept = [label for label in term.labels if label in needed]
    if kept == term.labels:
        return term
    rows = _arranged(b, term, kept, [label for label in term.labels if label not in needed])
    shape = [term.tensor.shape[term.labels.index(label)] for label in kept]
    return _Term(b.reshape(reduced(b, Op.ReduceSum, rows, [1]), shape), kept)


def _product(b: Emitter, x: _Term, y: _Term, needed: set[str], sizes: dict[str, int]) -> _Term:
    x, y = _summed(b, x, {*needed, *y.labels}), _summed(b, y, {*needed, *x.labels})
    shared = [label for label in x.labels if label in y.labels]
    batch, inner = [k for k in shared if k in needed], [k for k in shared if k not in needed]
    rows, columns = ([k for k in term.labels if k not in shared] for term in (x, y))
    left, right = _arranged(b, x, batch, rows, inner), _arranged(b, y, batch, inner, columns)
    result = matmul(b, left, right) if inner else multiply(b, left, right)
    labels = batch + rows + columns
    return _Term(b.reshape(result, [sizes[label] for label in labels]), labels)


@builder("Einsum", limits="float types, unless it only moves elements")
def einsum(b: Emitter, *operands: Tensor, equation: str) -> Tensor:
    inputs, output = _parse(equation, operands)
    sizes: dict[str, int] = {}
    for labels, x in zip(inputs, operands, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            require(1 in (known, size) or known == size, "the sizes of a label disagree")
            sizes[label] = known if size == 1 else size
    shape = [sizes[label] for label in output]
    if not all(sizes.values()):
        return b.full(shape, 0, operands[0].dtype)
    if len(operands) > 1 or sizes.keys() - output:
        require_float(operands[0])
    result, *rest = (_term(b, x, labels) for x, labels in zip(operands, inputs, strict=True))
    while rest:
        term = rest.pop(0)
        needed = {*output, *(label for later in rest for label in later.labels)}
        result = _product(b, result, term, needed, sizes)
    result = _summed(b, result, output)
    return b.reshape(_arranged(b, result, [k for k in output if k in result.labels]), shape)
