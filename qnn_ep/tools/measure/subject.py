"""The model under study, with its inputs and provider options."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from qnn_ep import api
from qnn_ep._util.files import refuse_overwriting
from qnn_ep.errors import InputError, NoSuchNode
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.array_files import load_arrays
from qnn_ep.tools.model.files import files_read, files_written_by, follow_links
from qnn_ep.tools.model.graph import WEIGHTS_FOLDER, OnnxGraph
from qnn_ep.tools.model.inputs import draw_inputs, fit_inputs, input_specs, sizes_option

FilePath: TypeAlias = str | os.PathLike[str]
ModelSource: TypeAlias = FilePath | bytes
InputSource: TypeAlias = Mapping[str, Any] | FilePath | None
Feed: TypeAlias = dict[str, Array]
Progress: TypeAlias = Callable[[str], AbstractContextManager[object]]

# These write files, name the whole model's inputs, or stop a run at the values being measured.
_NOT_FOR_EXPERIMENTS = (
    "debug", "dump_json_qnn_graph", "precompile_shapes", "profiling_file_path", "profiling_level",
    "saver_dir", "fault_dir", "dump_qnn_ir_dlc",
)  # fmt: skip


class Subject:
    def __init__(
        self,
        model: ModelSource,
        inputs: InputSource = None,
        dims: Mapping[str, int] | None = None,
        options: Mapping[str, object] | None = None,
        progress: Progress = nullcontext,
    ) -> None:
        if not isinstance(model, str | os.PathLike | bytes):
            raise InputError(f"a model is a path or bytes, not {type(model).__name__}")
        if inputs is not None and dims:
            raise InputError("give inputs or dimensions, not both: inputs have their own shapes")
        self.source = model if isinstance(model, bytes) else Path(model).expanduser()
        self.name = "model" if isinstance(self.source, bytes) else self.source.name
        self.options = {k.strip().lower(): v for k, v in (options or {}).items() if v is not None}
        self.options.pop("cache_dir", None)  # A cached graph has neither ops nor estimates.
        self.progress = progress
        self.dims = dict(dims or {})
        self.given = load_arrays(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        self.notes: list[str] = []  # What the reader should know about the inputs.
        self._feed: Feed | None = None
        self._inputs = inputs
        self.protect(files_written_by(self.options))

    def protect(self, outputs: Iterable[Path], reference: ModelSource | None = None) -> None:
        """Raises if one of the outputs is a file that is being read."""
        refuse_overwriting(outputs, lambda: files_read(self.source, self._inputs, reference))

    @cached_property
    def graph(self) -> OnnxGraph:
        """Empty for a model in ONNX Runtime's own format. Open a session first, to check it."""
        try:
            if isinstance(self.source, bytes):
                return OnnxGraph(onnx.load_model_from_string(self.source), None)
            model = onnx.load_model(self.source, "protobuf", load_external_data=False)
        except DecodeError:
            model = onnx.ModelProto()
        return OnnxGraph(
            model, None if isinstance(self.source, bytes) else follow_links(model, self.source)
        )

    def feed(self, session: ort.InferenceSession) -> Feed:
        """The given inputs, or seeded ones, for a session on the whole model."""
        if self._feed is None:
            specs = input_specs(session)
            if self.given is not None:
                self._feed = fit_inputs(specs, self.given)
            else:
                self._feed = draw_inputs(specs, self.dims)
                symbols = {s or "?" for spec in specs for s in spec.shape if isinstance(s, str)}
                if unset := ", ".join(sorted(symbols - self.dims.keys())):
                    self.notes.append(f"Size 1 is assumed for {unset}; give --dim or --inputs.")
        return self._feed

    def open(self, model: bytes | None = None, /, **changes: object) -> ort.InferenceSession:
        """A session on the provider. `model` is one derived from the subject."""
        settings = ort.SessionOptions()
        settings.log_severity_level = 4
        # The provider is asked before the higher levels, which only rewrite the CPU's nodes.
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        for key, value in self._config(model).items():
            settings.add_session_config_entry(key, value)
        options = {**self.options, **changes}
        if model is None:
            options |= sizes_option(self.source, self.given, self.dims, options)
        return api.session(model or self.source, settings, **options)

    def experiment(self, model: bytes | None = None, /, **changes: object) -> ort.InferenceSession:
        """A session that the user did not ask for. It leaves and repairs nothing."""
        options = {**dict.fromkeys(_NOT_FOR_EXPERIMENTS), "verify": "off", **changes}
        with warnings.catch_warnings(action="ignore", category=NoSuchNode):
            return self.open(model, **options)

    def on_cpu(self, model: bytes | None = None) -> ort.InferenceSession:
        return cpu_session(model or self.source, self._config(model))

    def _config(self, model: bytes | None) -> dict[str, str]:
        return {WEIGHTS_FOLDER: self.graph.folder} if model and self.graph.folder else {}
