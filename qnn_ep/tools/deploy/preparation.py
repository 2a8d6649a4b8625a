"""From a model, its sizes and its samples to what is compiled for each file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir

from qnn_ep._util import progress
from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.options import integer, parse_value
from qnn_ep.tools.deploy.ranged import ranged
from qnn_ep.tools.deploy.records import ModelToCompile
from qnn_ep.tools.deploy.sizes import Point, Sizes, point_of, with_names, worked_out
from qnn_ep.tools.deploy.spans import Span
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.model.array_files import load_arrays
from qnn_ep.tools.model.editing import forget_shapes, serialized, simplified
from qnn_ep.tools.model.files import EditedModel, files_read
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import Feed, InputSpec, draw_inputs, fit_inputs, read_outline
from qnn_ep.tools.model.samples import Sample, Samples, SampleSource, read_samples, sample_files

Inputs: TypeAlias = SampleSource | Mapping[str, Any] | None
_MOST_RESIZED = 4  # For a file that no sample fits. Each is checked with another file anyway.


@dataclass(eq=False)
class Source:
    """A model to compile, with its samples. `scratch` must outlive the compilation."""

    path: Path
    inputs: Inputs
    scratch: Path
    bound: int | None = None

    def __post_init__(self) -> None:
        self._declared, self._has_external_data = read_outline(self.path)
        self.specs = with_names(self._declared)
        self.samples = _samples(self.inputs, self.specs, self._new_folder())
        self._seen = list(map(self._point_of, self.samples.each))

    def sizes(self, given: Mapping[str, Span]) -> Sizes:
        return worked_out(self.specs, given, self._seen, self._runs)

    def to_compile(self, out: Path, sizes: Sizes, others: Sequence[Sizes] = ()) -> ModelToCompile:
        """`others` are the sizes of the files that are compiled beside it."""
        samples, notes = self._samples_for(sizes, others)
        is_folder = (
            isinstance(self.inputs, str | os.PathLike) and Path(self.inputs).expanduser().is_dir()
        )
        also_read = [*files_read(self.inputs), *sample_files(self.inputs if is_folder else None)]
        model = ModelToCompile(
            self.path, out, sizes.fixed, samples, list(files_read(self.path)), also_read,
            self._has_external_data, self._named, sizes, notes,
        )  # fmt: skip
        if not sizes.ranges and self.bound is None:
            return model
        most = None if self.bound is None else parse_value("bound", self.bound, integer("a size"))
        with progress.step(f"Padding {self.path.name}"):
            graph = simplified(self._named or self.path, sizes.fixed, self._new_folder())
            sample = max(samples, key=_elements) if samples else draw_inputs(self.specs, sizes.most)
            edited, unpadded = ranged(graph, sizes, sample, most)
        return model._replace(dims={}, edited=edited, is_padded=True, unpadded=unpadded)

    @cached_property
    def _named(self) -> EditedModel | None:
        """With names for its nameless axes, by which ONNX Runtime can fix them."""
        if self.specs == self._declared:
            return None
        graph, shapes = OnnxGraph.load(self.path), {spec.name: spec.shape for spec in self.specs}
        forget_shapes(graph.model)
        for x in (x for x in graph.model.graph.inputs if shapes.get(str(x.name))):
            x.shape = onnx_ir.Shape(shapes[str(x.name)])
        for y in (y for y in graph.model.graph.outputs if y.shape and not y.is_graph_input()):
            y.shape = onnx_ir.Shape(None if str(n) in ("?", "-1") else n for n in y.shape or ())
        return serialized(graph.model, graph)

    @cached_property
    def _cpu(self) -> Cpu:
        return Cpu(self.path)

    def _point_of(self, sample: Sample) -> Point:
        feed = sample.load()
        try:
            return point_of(self.specs, feed)
        except InputError as error:
            raise InputError(f"{sample.label}: {error}") from None

    def _runs(self, sizes: Sizes) -> bool:
        if min(sizes.least.values(), default=0) < 0:
            return False
        try:
            for point in (sizes.most, sizes.least):
                self._cpu.infer(sizes.resized(self.samples[0], point))
        except ORT_ERRORS:
            return False
        return True

    def _samples_for(
        self, sizes: Sizes, others: Sequence[Sizes]
    ) -> tuple[Samples, tuple[str, ...]]:
        """Those that fit. One that fits no file is cut off or repeated, and never dropped."""
        own, misfits = list[Sample](), list[Sample]()
        for sample, point in zip(self.samples.each, self._seen, strict=True):
            if sizes.nearest(point) == point:
                own.append(sample)
            elif all(other.nearest(point) != point for other in others):
                misfits.append(sample)
        misfits = misfits if own or misfits else [*self.samples.each[:_MOST_RESIZED]]
        resized = (x._replace(load=partial(_fitted, x, sizes)) for x in misfits)
        note = f"{len(misfits)} of the samples had other sizes, and were cut off or repeated to fit"
        return Samples([*own, *resized]), (note,) * bool(misfits)

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def _samples(inputs: Inputs, specs: Sequence[InputSpec], scratch: Path) -> Samples:
    """One dict or file, or what `quantize` takes."""
    if inputs is None:
        return Samples([])
    if isinstance(inputs, str | os.PathLike) and not Path(inputs).expanduser().is_dir():
        inputs = load_arrays(inputs)
    if isinstance(inputs, Mapping):
        return Samples([Sample("the inputs", fit_inputs(specs, inputs).copy)])
    if not (samples := read_samples(inputs, specs, scratch)):
        raise InputError("the inputs hold no sample; give a .npz file, or a folder of them")
    return samples


def _fitted(sample: Sample, sizes: Sizes) -> Feed:
    feed = sample.load()
    return sizes.resized(feed, sizes.nearest(point_of(sizes.specs, feed)))


def _elements(feed: Feed) -> tuple[bool, int]:
    """The fullest sample has the most to repeat."""
    return all(x.size for x in feed.values()), sum(x.size for x in feed.values())
