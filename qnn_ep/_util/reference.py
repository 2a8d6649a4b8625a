"""ONNX Runtime's CPU provider, as the standard of what is right."""

from __future__ import annotations

import os
from collections.abc import Mapping

import onnxruntime as ort


def cpu_session(
    model: str | os.PathLike[str] | bytes, config: Mapping[str, str] | None = None, threads: int = 0
) -> ort.InferenceSession:
    """Without graph optimisations, which on x86-64 move quantized results by tens of steps."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Failures are raised; they need not be printed as well.
    options.enable_cpu_mem_arena = False  # Memory goes back as soon as a run is over.
    for key, value in {"session.intra_op.allow_spinning": "0", **(config or {})}.items():
        options.add_session_config_entry(key, value)
    source = model if isinstance(model, bytes) else os.path.expanduser(model)  # noqa: PTH111
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def is_from_onnxruntime(error: Exception) -> bool:
    """Its exceptions have no base of their own."""
    return type(error).__module__.startswith("onnxruntime")
