"""Adds nodes to an ONNX graph, written as calls: `add.Mul(x, np.float32(2))`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir
from onnx_ir import Value

from qnn_ep.ir.tensor import Array

MICROSOFT = "com.microsoft"
_WIDE_QDQ_SINCE = 21  # Before this opset, only ONNX Runtime's own operators take 16 bits.


class Steps(NamedTuple):
    """The scale and the zero point of a QuantizeLinear. The zero point has the stored type."""

    scale: np.float32
    zero_point: np.integer[Any]

    @classmethod
    def covering(cls, low: float, high: float) -> Steps:
        """In 16 bits."""
        low, high = min(low, 0), max(high, 0)
        scale = max(high - low, 1e-12) / 65535
        return cls(np.float32(scale), np.uint16(round(-low / scale)))

    @classmethod
    def symmetric(cls, reach: float, dtype: type[np.unsignedinteger[Any]] = np.uint16) -> Steps:
        most = np.iinfo(dtype).max // 2
        return cls(np.float32(max(reach, 1e-12) / most), dtype(most + 1))

    @classmethod
    def of(cls, node: onnx_ir.Node | None) -> Steps | None:
        """Those of a QuantizeLinear or a DequantizeLinear with one constant scale."""
        if node is None or node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            return None
        given = [x.const_value for x in node.inputs[1:] if x is not None]
        scalars = [x.numpy().ravel()[0] for x in given if x is not None and x.size == 1]
        return cls(*scalars) if len(scalars) == 2 else None

    @property
    def reach(self) -> float:
        limits, zero = np.iinfo(self.zero_point.dtype), int(self.zero_point)
        return float(self.scale) * max(limits.max - zero, zero - limits.min)


class NodeWriter:
    """The nodes go to the graph's end, so it must be sorted afterwards.

    Arrays and numbers become initializers. `prefix` starts all new names, and must be new.
    """

    def __init__(self, graph: onnx_ir.Graph, prefix: str) -> None:
        self._graph, self._prefix, self._numbers = graph, prefix, itertools.count()

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(op, *inputs, **attributes).outputs[0]

    def node(
        self, op: str, *inputs: object, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> onnx_ir.Node:
        name = f"{self._prefix}/{op}_{next(self._numbers)}"
        operands = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        results = [Value(name=f"{name}:{n}") for n in range(outputs)]
        node = onnx_ir.node(op, operands, attributes, domain=domain, outputs=results, name=name)
        self._graph.append(node)
        if domain:
            self._graph.opset_imports.setdefault(domain, 1)
        return node

    def constant(self, given: Any) -> Value:
        is_tensor = isinstance(given, onnx_ir.Tensor | onnx_ir.ExternalTensor)
        tensor = given if is_tensor else onnx_ir.tensor(_array(given))
        tensor.name = f"{self._prefix}/constant_{next(self._numbers)}"
        self._graph.register_initializer(value := Value(name=tensor.name, const_value=tensor))
        return value

    def quantized(self, x: Value, steps: Steps) -> Value:
        return self.QuantizeLinear(x, *steps, domain=self._qdq_domain)

    def dequantized(self, x: Value, steps: Steps) -> Value:
        return self.DequantizeLinear(x, *steps, domain=self._qdq_domain)

    def rounded(self, x: Value, steps: Steps | None) -> Value:
        """Without `steps`, it stays in float."""
        return self.dequantized(self.quantized(x, steps), steps) if steps else x

    @property
    def _qdq_domain(self) -> str:
        return "" if self._graph.opset_imports[""] >= _WIDE_QDQ_SINCE else MICROSOFT


def _array(given: Any) -> Array:
    array = np.asarray(given)
    return array.astype(np.float32) if array.dtype == np.float64 else array.copy(order="C")


def supersede(old: Value, new: Value) -> None:
    """`new` takes the place and the name of `old`."""
    name, unique = old.name, new.name
    reroute(old, new)
    old.name, new.name = f"{unique}/before", name


def reroute(old: Value, new: Value, uses: Any = None) -> None:
    """The readers of `old`, or these `uses` of it, read `new`. An output keeps its name."""
    for node, index in list(old.uses() if uses is None else uses):
        node.replace_input_with(index, new)
    if old.is_graph_output():
        assert old.graph is not None
        outputs, name = old.graph.outputs, old.name
        outputs[list(outputs).index(old)] = new
        old.name, new.name, new.type, new.shape = f"{new.name}/before", name, old.type, old.shape
