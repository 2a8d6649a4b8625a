"""ONNX Runtime's CPU provider, as the standard of what is right."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state

from qnn_ep.errors import BackendError, Error
from qnn_ep.ir.source import messages
from qnn_ep.ir.source.graph import PACKED, SourceGraph, SourceNode, Value
from qnn_ep.ir.tensor import Array, Shape

# Larger constants are fed like inputs: that copies nothing, and has no limit of 2 GB.
_INLINE_ELEMENTS = 1024


class RunFailed(Exception):
    """The CPU provider has opened a source graph, but fails on these inputs."""


# For `except`: ONNX Runtime's exceptions have no base of their own.
ORT_ERRORS: tuple[type[Exception], ...] = tuple(
    each
    for each in (*vars(onnxruntime_pybind11_state).values(), RunFailed)
    if isinstance(each, type) and issubclass(each, Exception)
)
RUN_FAILURES: tuple[type[Exception], ...] = (BackendError, *ORT_ERRORS)  # An engine failed.
KNOWN_ERRORS: tuple[type[Exception], ...] = (Error, *ORT_ERRORS)  # Any other is a bug.


def cpu_session(
    model: str | os.PathLike[str] | bytes, config: Mapping[str, str] | None = None, threads: int = 0
) -> ort.InferenceSession:
    """Without graph optimisations, which on x86-64 move quantized results by tens of steps."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Nodes run in the model's order, so that a tensor with many readers is not kept for long.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Failures are raised; they need not be printed as well.
    options.enable_cpu_mem_arena = False  # Memory goes back as soon as a run is over.
    for key, value in {"session.intra_op.allow_spinning": "0", **(config or {})}.items():
        options.add_session_config_entry(key, value)
    source = model if isinstance(model, bytes) else os.path.expanduser(model)  # noqa: PTH111
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


class CpuGraph:
    """Takes inputs of any shape."""

    def __init__(self, graph: SourceGraph) -> None:
        self._fed, model = serialized(graph)
        self._session, self._outputs = cpu_session(model), graph.outputs

    def run(self, values: Mapping[str, Value], seconds: float | None = None) -> dict[str, Array]:
        """`values` has the data of the inputs and of the constants. After `seconds`, it fails."""
        feed, settings = {name: values[name].array for name in self._fed}, ort.RunOptions()
        timer = threading.Timer(seconds or 0, setattr, (settings, "terminate", True))
        if seconds is not None:
            timer.start()
        try:
            return dict(zip(self._outputs, self._session.run(None, feed, settings), strict=True))
        except ORT_ERRORS as error:
            raise RunFailed(str(error)) from None
        finally:
            timer.cancel()


def inferred_shapes(graph: SourceGraph) -> dict[str, Shape]:
    """Of the outputs whose shapes follow from those of the inputs. Nothing is run."""
    outputs = cpu_session(serialized(graph, _declared_if_fixed)[1]).get_outputs()
    # ONNX Runtime reports an unknown rank as a scalar's.
    known = (y for y in outputs if y.shape or graph.values[y.name].shape == ())
    return {y.name: tuple(y.shape) for y in known if all(isinstance(n, int) for n in y.shape)}


def serialized(
    graph: SourceGraph, declare: Callable[[Value], Any] = messages.declared
) -> tuple[list[str], bytes]:
    """The names of its inputs, and the model."""
    needed = dict.fromkeys(name for node in graph.nodes for name in node.reads)
    free = [graph.values[name] for name in needed if name not in graph.producers]
    fed = [value for value in free if not _is_inline(value)]
    model = messages.model_class()(
        ir_version=10,
        opset_import=[{"domain": d, "version": v} for d, v in graph.opsets.items()],
        graph={
            "name": "graph",
            "node": list(map(_named, graph.nodes, itertools.count())),
            "input": list(map(declare, fed)),
            "output": [{"name": name} for name in graph.outputs],
            "initializer": [messages.initializer(value) for value in free if _is_inline(value)],
        },
    )
    return [value.name for value in fed], model.SerializeToString()


def _named(node: SourceNode, number: int) -> dict[str, Any]:
    """Errors show the name, which must be unique."""
    return {"name": f"{node.label}#{number}", **messages.node_message(node)}


def _is_inline(value: Value) -> bool:
    if not value.is_constant or value.dtype is None:
        return False
    return value.element_type in PACKED or prod(value.static_shape or ()) <= _INLINE_ELEMENTS


def _declared_if_fixed(value: Value) -> dict[str, Any]:
    declare = messages.declared if value.static_shape is None else messages.declared_with_shape
    return declare(value)
