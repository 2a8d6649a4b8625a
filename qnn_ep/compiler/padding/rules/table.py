"""The rules by operator, and what many of them share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import TypeAlias

from qnn_ep.compiler.padding.layouts import Layout, Layouts
from qnn_ep.compiler.padding.padder import Padded, Padder
from qnn_ep.compiler.registry import require
from qnn_ep.ir.source import SourceNode

Rule: TypeAlias = Callable[[Padder, SourceNode], object]
RULES: dict[str, Rule] = {}


def pads(ops: str) -> Callable[[Rule], Rule]:
    """`ops` has names with spaces between, of ONNX's domain or ONNX Runtime's."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def common(p: Padder, names: Sequence[str], layouts: Sequence[Layout]) -> Layout:
    """For one axis that these operands share. The largest that the NPU computes has its way."""

    def weight(pair: tuple[str, Layout]) -> tuple[bool, bool, int]:
        name, layout = pair
        size = 0 if p.is_fed(name) else prod(p.bucket.shape(p.layouts(name)))
        return layout != 1, not p.is_fed(name), size

    return max(zip(names, layouts, strict=True), key=weight)[1]


def broadcast(p: Padder, names: Sequence[str], shapes: Sequence[Layouts]) -> Layouts:
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(common(p, names, layouts) for layouts in axes)


def within(own: Layouts, whole: Layouts) -> Layouts:
    """The layouts that an operand needs in order to broadcast to `whole`."""
    return tuple(1 if a == 1 else b for a, b in zip(own[::-1], whole[::-1], strict=False))[::-1]


def aligned(p: Padder, name: str, whole: Layouts) -> Padded | None:
    return p.operand(name, within(p.layouts(name), whole)) if name else None


def replaced(layouts: Layouts, axis: int, *others: Layout) -> Layouts:
    axis %= len(layouts)
    return (*layouts[:axis], *others, *layouts[axis + 1 :])


def packed(p: Padder, name: str, axes: Sequence[int]) -> Padded:
    """With the padding of these axes at their ends."""
    layouts = p.layouts(name)
    for axis in axes:
        layouts = replaced(layouts, axis, p.bucket.packed(layouts[axis]))
    return p.operand(name, layouts)


def repeating(p: Padder, name: str, axes: Sequence[int]) -> Padded:
    """The padding of these axes is at their ends, and repeats the last true element."""
    if p.is_fed(name):
        return packed(p, name, axes)
    x = p.operand(name)
    for axis in (axis % len(x.layouts) for axis in axes):
        if p.bucket.is_padded(x.layouts[axis]):
            x = p.with_copies(x, axis, p.bucket.packed(x.layouts[axis]))
    return x


def with_leading(p: Padder, name: str, leading: Layouts) -> Layouts:
    """Of an output whose first axes are known, and whose others have no padding."""
    others = tuple(map(p.layout_for, p.symbols.histories(name)[len(leading) :]))
    require(not any(map(p.bucket.is_padded, others)), "it works along an axis whose size changes")
    return (*leading, *others)


def row_by_row(p: Padder, node: SourceNode, count: int) -> None:
    """It treats each index of its first operand's first `count` axes by itself."""
    x = p.operand(node.inputs[0])
    leading, others = x.layouts[:count], x.layouts[count:]
    require(not any(map(p.bucket.is_padded, others)), "it works along an axis whose size changes")
    outputs = (with_leading(p, y, leading) if y else () for y in node.outputs)
    p.keep(node, [x, *p.unpadded(node.inputs[1:])], *outputs)


def optional(node: SourceNode, place: int) -> str:
    return node.inputs[place] if place < len(node.inputs) else ""


def listed(p: Padder, node: SourceNode, attribute: str, place: int) -> list[int]:
    """What is an attribute in old opsets, and an input in new ones."""
    name = optional(node, place)
    return list(p.fixed(name).reshape(-1).tolist() if name else node.attributes.get(attribute, ()))
