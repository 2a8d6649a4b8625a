"""Lowers a node to the op of the same name in a user's op package."""

from __future__ import annotations

from typing import Any

import numpy as np

from qnn_ep.compiler.registry import Builder
from qnn_ep.compiler.toolkit import Emitter, Tensor, require
from qnn_ep.ir.ops import F32, I32, OpDef
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.options import OpPackage


def package_builder(package: OpPackage, node: SourceNode, graph: SourceGraph) -> Builder:
    """Inputs go in order, attributes become parameters, and the model gives the outputs' shapes."""

    def build(b: Emitter, *inputs: Tensor, **attributes: Any) -> tuple[Tensor, ...]:
        require(all(inputs), "an op package cannot take an absent input")
        outputs = []
        for value in (graph.values[name] for name in node.outputs if name):
            shape, dtype = value.static_shape, value.dtype
            require(shape is not None and dtype, f"the model must give the shape of '{value.name}'")
            outputs.append(Tensor(shape or (), np.dtype(dtype)))
        kinds = {name: np.asarray(value).dtype.kind for name, value in attributes.items()}
        require(set(kinds.values()) <= set("if"), "an op package takes only numeric attributes")
        op = OpDef(name=node.op, package=package.name)
        op.params = {name: F32 if kind == "f" else I32 for name, kind in kinds.items()}
        return b.emit_into(op, inputs, outputs, **attributes)

    return Builder(node.op, node.domain, 1, build, "", quantized=False, builtin=False)
