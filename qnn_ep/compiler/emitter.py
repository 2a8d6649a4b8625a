"""The object that builders add QNN nodes through."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qnn_ep.compiler.registry import Builder, find_for_decomposition, require
from qnn_ep.errors import Unsupported
from qnn_ep.ir import constants
from qnn_ep.ir.folding import FOLDS
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import Op, OpDef
from qnn_ep.ir.source import NEWEST, SourceNode
from qnn_ep.ir.target import Target
from qnn_ep.ir.tensor import BOOL, INT32, Shape, Tensor


class Emitter:
    """Collects the nodes of one lowering. Ops on constants are folded, and emit nothing."""

    def __init__(
        self, target: Target, node: SourceNode | None = None, user_builders: Sequence[Builder] = ()
    ) -> None:
        self.target, self._user_builders = target, user_builders
        self.node = node  # The ONNX node being lowered; None in a pass.
        self.origin: tuple[str, ...] = (node.label,) if node else ()
        self.nodes: list[Node] = []
        self._wanted = tuple(map(bool, node.outputs)) if node else (True,)

    @property
    def onnx(self) -> _Operators:
        """`b.onnx.Add(x, y)` calls the newest built-in builder of an ONNX operator."""
        return _Operators(self)

    @property
    def opset(self) -> int:
        """The version of the operator being lowered."""
        return self.node.version if self.node else NEWEST

    @property
    def output_count(self) -> int:
        return len(self._wanted)

    def wants(self, output: int) -> bool:
        """Whether the node has this optional output. Through `b.onnx`, only the first is wanted."""
        return output < len(self._wanted) and self._wanted[output]

    def emit(
        self,
        op: OpDef,
        *inputs: Tensor | None,
        shape: Iterable[int] | None = None,
        dtype: DTypeLike | None = None,
        **params: Any,
    ) -> Tensor:
        """Add an op with one output.

        By default the output has the inputs' broadcast shape, and the type and encoding of the
        first one (of the last, for Select). Trailing inputs that are None are left out.
        """
        operands = _present(inputs)
        size = broadcast_shape(*operands) if shape is None else tuple(map(int, shape))
        if dtype is not None or op.predicate:
            output = Tensor(size, BOOL if dtype is None else np.dtype(dtype))
        else:
            output = operands[-1 if op is Op.ElementWiseSelect else 0].like(size)
        if 0 in size:
            return self.constant(np.zeros(size, output.dtype))
        if op in FOLDS and all(x.is_constant and not x.encoding for x in operands):
            fold = FOLDS[op]
            return constants.deferred(
                size, output.dtype, lambda: fold(*(x.value for x in operands), **params), *operands
            )
        return self.emit_into(op, operands, [output], **params)[0]

    def emit_into(
        self, op: OpDef, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **params: Any
    ) -> tuple[Tensor, ...]:
        """Add an op whose outputs the caller has made. Nothing is folded."""
        if unknown := params.keys() - op.params.keys():
            raise TypeError(f"{op.name} has no parameter '{min(unknown)}'")
        frozen = {name: _frozen(value) for name, value in params.items()}
        self.nodes.append(Node(op, tuple(inputs), tuple(outputs), frozen, self.origin))
        return tuple(outputs)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        array = np.asarray(value, dtype)
        return Tensor(array.shape, array.dtype, data=array)

    def scalar(self, value: float, *, like: Tensor) -> Tensor:
        return self.constant(value, like.dtype)

    def full(self, shape: Iterable[int], value: float, dtype: DTypeLike) -> Tensor:
        """A constant with one value throughout, which takes no memory until it is used."""
        return self.constant(np.broadcast_to(np.asarray(value, dtype), tuple(map(int, shape))))

    def axes(self, x: Tensor, axes: ArrayLike) -> tuple[int, ...]:
        """Axes of `x`, counted from the front, in order and each once."""
        return tuple(sorted({self.axis(x, axis) for axis in np.ravel(axes)}))

    def axis(self, x: Tensor, axis: int) -> int:
        """An axis of `x`, counted from the front."""
        require(-x.rank <= axis < x.rank, f"axis {axis} is out of range for rank {x.rank}")
        return int(axis) % x.rank

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        return x if x.dtype == dtype else self.emit(Op.Cast, x, dtype=dtype)

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        """One size may be -1."""
        sizes = tuple(map(int, shape))
        if -1 in sizes:
            rest = x.size // max(1, -prod(sizes))
            sizes = tuple(rest if size == -1 else size for size in sizes)
        if prod(sizes) != x.size or min(sizes, default=0) < 0:
            raise Unsupported(f"cannot reshape {list(x.shape)} to {list(sizes)}")
        if sizes == x.shape:
            return x
        if x.is_constant:
            return constants.reshaped(x, sizes)
        return self.emit(Op.Reshape, x, shape=sizes)

    def transpose(self, x: Tensor, perm: Iterable[int]) -> Tensor:
        order = tuple(map(int, perm))
        require(sorted(order) == list(range(x.rank)), "the permutation does not fit the rank")
        if order == tuple(range(x.rank)):
            return x
        if x.is_constant:
            return constants.transposed(x, order)
        return self.emit(Op.Transpose, x, shape=[x.shape[i] for i in order], perm=order)

    def moveaxis(self, x: Tensor, source: int, destination: int) -> Tensor:
        order = list(range(x.rank))
        order.insert(self.axis(x, destination), order.pop(self.axis(x, source)))
        return self.transpose(x, order)

    def unsqueeze(self, x: Tensor, axis: int) -> Tensor:
        axis %= x.rank + 1
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Tensor, axis: int) -> Tensor:
        axis = self.axis(x, axis)
        return self.reshape(x, x.shape[:axis] + x.shape[axis + 1 :])

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        """Add leading axes of size 1."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def broadcast_to(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        sizes = tuple(map(int, shape))
        x = self.with_rank(x, len(sizes))
        if x.shape == sizes:
            return x
        multiples = [new if old == 1 else 1 for old, new in zip(x.shape, sizes, strict=True)]
        return self.emit(Op.Tile, x, shape=sizes, multiples=multiples)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        axis = self.axis(parts[0], axis)
        kept = [x for x in parts if x.shape[axis]] or [parts[0]]
        if len(kept) == 1:
            return kept[0]
        shape = list(kept[0].shape)
        shape[axis] = sum(x.shape[axis] for x in kept)
        return self.emit(Op.Concat, *kept, shape=shape, axis=axis)

    def slice(self, x: Tensor, axis: int, start: int, stop: int | None, step: int = 1) -> Tensor:
        """`x[start:stop:step]` on one axis, by Python's rules."""
        ranges = [range(size) for size in x.shape]
        ranges[self.axis(x, axis)] = range(x.shape[axis])[start:stop:step]
        return self.select_ranges(x, ranges)

    def split(self, x: Tensor, count: int, axis: int = -1) -> Sequence[Tensor]:
        """Equal parts."""
        axis = self.axis(x, axis)
        size = x.shape[axis] // count
        if x.is_constant or count == 1:
            return [self.slice(x, axis, i * size, (i + 1) * size) for i in range(count)]
        parts = [x.like((*x.shape[:axis], size, *x.shape[axis + 1 :])) for _ in range(count)]
        cuts = range(size, x.shape[axis], size)
        return self.emit_into(Op.Split, [x], parts, axis=axis, split_index=cuts)

    def select_ranges(self, x: Tensor, ranges: Sequence[range]) -> Tensor:
        """Keep the given indices of each axis."""
        if all(r == range(size) for r, size in zip(ranges, x.shape, strict=True)):
            return x
        triples = [_triple(r) for r in ranges]
        return self.emit(Op.StridedSlice, x, shape=map(len, ranges), ranges=triples)

    def take(self, x: Tensor, indices: ArrayLike, axis: int) -> Tensor:
        """Gather at non-negative indices that are known now."""
        axis = self.axis(x, axis)
        positions = self.constant(indices, INT32)
        shape = x.shape[:axis] + positions.shape + x.shape[axis + 1 :]
        return self.emit(Op.Gather, x, positions, shape=shape, axis=axis)


class _Operators:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def __getattr__(self, op: str) -> Callable[..., Any]:
        emitter = self._emitter
        found = find_for_decomposition(emitter._user_builders, op)
        if found is None:
            raise AttributeError(f"there is no builder for the ONNX operator {op}")

        def call(*inputs: Any, **attributes: Any) -> Any:
            outer, emitter._wanted = emitter._wanted, (True,)
            try:
                return found.call(emitter, inputs, attributes)
            finally:
                emitter._wanted = outer

        return call


def broadcast_shape(*tensors: Tensor) -> Shape:
    first = tensors[0].shape
    if all(x.shape == first for x in tensors):
        return first
    try:
        return np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError:
        shapes = " and ".join(str(list(x.shape)) for x in tensors)
        raise Unsupported(f"shapes {shapes} do not broadcast") from None


def _present(inputs: Sequence[Tensor | None]) -> list[Tensor]:
    operands = list(inputs)
    while operands and operands[-1] is None:
        operands.pop()
    for x in operands:
        if not isinstance(x, Tensor):
            raise TypeError(f"an op's inputs must be tensors, not {type(x).__name__}")
    return operands  # type: ignore[return-value]


def _triple(indices: range) -> tuple[int, int, int]:
    """Start, end and step, with the end just past the last index."""
    if len(indices) <= 1:
        return indices.start, indices.start + len(indices), 1
    return indices.start, indices[-1] + (1 if indices.step > 0 else -1), indices.step


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value
