"""Asks the backend whether it accepts a node."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np

from qnn_ep import _native
from qnn_ep.backend import marshal
from qnn_ep.backend.marshal import Role
from qnn_ep.backend.status import CallError, status_name, summarize_log
from qnn_ep.ir.graph import Node
from qnn_ep.ir.tensor import Tensor

_MAX_BYTES = 2**32 - 1


class Validator:
    """Returns the backend's objection to a node, or None. Like nodes are asked about once."""

    def __init__(self, backend: _native.Backend | None) -> None:
        self._backend = backend  # Without one, everything passes.
        self._verdicts: dict[tuple[Any, ...], str | None] = {}

    def __call__(self, node: Node) -> str | None:
        key = marshal.signature(node)
        if key not in self._verdicts:
            self._verdicts[key] = self._ask(node)
        return self._verdicts[key]

    def _ask(self, node: Node) -> str | None:
        for tensor in (*node.inputs, *node.outputs):
            if tensor.size * tensor.stored_dtype.itemsize > _MAX_BYTES:
                return f"QNN cannot hold a tensor of 4 GiB or more, as {tensor} is"
        if self._backend is None:
            return None
        blanks: list[Any] = []
        inputs = [_describe(x, f"in{i}", blanks) for i, x in enumerate(node.inputs)]
        outputs = [_describe(y, f"out{i}", blanks) for i, y in enumerate(node.outputs)]
        params = [
            (key, x if isinstance(x, tuple) else marshal.describe_array(x, key).native())
            for key, x in marshal.describe_params(node)
        ]
        op = node.op
        try:
            self._backend.validate(op.name, op.package, op.name, params, inputs, outputs)
        except CallError as error:
            operands = ", ".join(map(repr, node.inputs))
            said = summarize_log(error.log) or status_name(error.status)
            return f"the backend rejects {op.name}({operands}): {said}"
        return None


def _describe(tensor: Tensor, name: str, blanks: list[Any]) -> _native.Tensor:
    if not tensor.is_constant:
        return marshal.describe_tensor(tensor, name, Role.INTERNAL).native()
    described = marshal.describe_tensor(tensor, name, Role.STATIC).native()
    if tensor.size > marshal.HELD_ELEMENTS:
        # Untouched pages stand in for weights, which are then computed only once, for the graph.
        size = tensor.size * tensor.stored_dtype.itemsize
        blanks.append(np.frombuffer(mmap.mmap(-1, size), np.uint8))
        described.borrow(blanks[-1].ctypes.data, size)
    return described
