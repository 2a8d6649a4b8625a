"""The model under study, with its inputs and provider options."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import onnxruntime as ort

from qnn_ep._util.files import refuse_overwriting
from qnn_ep.errors import InputError, NoSuchNode
from qnn_ep.options import Options, Trait, parse_options
from qnn_ep.tools.measure.runners import Npu
from qnn_ep.tools.model.files import EditedModel, FilePath, files_read, files_written_by
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import (
    Feed,
    InputSource,
    draw_inputs,
    fit_inputs,
    given_arrays,
    input_specs,
    planned_for,
    settings_for,
)

ModelSource: TypeAlias = FilePath | bytes


class Subject:
    def __init__(
        self,
        model: ModelSource,
        inputs: InputSource = None,
        dims: Mapping[str, int] | None = None,
        options: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike | bytes):
            raise InputError(f"a model is a path or bytes, not {type(model).__name__}")
        if inputs is not None and dims:
            raise InputError("give inputs or dimensions, not both: inputs have their own shapes")
        self.source = model if isinstance(model, bytes) else Path(model).expanduser()
        self.name = "model" if isinstance(self.source, bytes) else self.source.name
        # A cached graph has neither ops nor estimates.
        self.options = replace(parse_options(options or {}), cache_dir=None)
        self.dims = dict(dims or {})
        self.given = given_arrays(inputs)
        self.notes: list[str] = []  # What the reader should know about the inputs.
        self._feed: Feed | None = None
        self.inputs = inputs
        self.protect(files_written_by(self.options))

    def protect(self, outputs: Iterable[Path], reference: ModelSource | None = None) -> None:
        """Raises if one of the outputs is a file that is being read."""
        refuse_overwriting(outputs, lambda: files_read(self.source, self.inputs, reference))

    @cached_property
    def graph(self) -> OnnxGraph:
        return OnnxGraph.load(self.source)

    @cached_property
    def files(self) -> list[Path | None]:
        """The model's, as the sources of a file that holds its weights."""
        return [None] if isinstance(self.source, bytes) else list(files_read(self.source))

    def feed(self, session: ort.InferenceSession) -> Feed:
        """The given inputs, or seeded ones, for a session on the whole model."""
        if self._feed is None:
            specs = input_specs(session)
            if self.given is not None:
                self._feed = fit_inputs(specs, self.given)
            else:
                self._feed = draw_inputs(specs, self.dims)
                symbols = {symbol or "?" for spec in specs for symbol in spec.symbols}
                if unset := ", ".join(sorted(symbols - self.dims.keys())):
                    self.notes.append(f"Size 1 is assumed for {unset}; give --dim or --inputs.")
        return self._feed

    def open(self, model: EditedModel | None = None, /, **changes: Any) -> Npu:
        """With `changes` to the parsed options. `model` is one derived from the subject."""
        settings = settings_for(config={"session.intra_op.allow_spinning": 0})
        # The provider is asked before the higher levels, which only rewrite the CPU's nodes.
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options = replace(self.options, **changes)
        if model is None:
            options = planned_for(self.source, self.given, self.dims, options)
        return Npu(model or self.source, options, settings)

    def experiment(self, model: EditedModel | None = None, /, **changes: Any) -> Npu:
        """A session that the user did not ask for. It writes no file, and repairs nothing."""
        defaults = Options().having(Trait.OBSERVES | Trait.NAMES_INPUTS)
        with warnings.catch_warnings(action="ignore", category=NoSuchNode):
            return self.open(model, **defaults | {"verify": "off"} | changes)
