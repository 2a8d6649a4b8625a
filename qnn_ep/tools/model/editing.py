"""A model as a provider gets it: with its sizes fixed, and its constants folded."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnxruntime as ort

from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.tools.model.graph import OnnxGraph


def simplified(model: Path, dims: Mapping[str, int], folder: Path) -> OnnxGraph:
    """Its weights are written to `folder`, so that no message comes near protobuf's 2 GB."""
    path, options = folder / "simplified.onnx", ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "simplified.data")
    options.add_session_config_entry("session.disable_prepacking", "1")
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    try:
        ort.InferenceSession(str(model), options, ["CPUExecutionProvider"])
    except ORT_ERRORS as error:
        raise InputError(f"ONNX Runtime cannot open '{model}': {error}") from None
    return OnnxGraph(onnx.load(path, load_external_data=False), folder)
