"""The host's part in a run of a padded graph: checking the sizes, padding, and cutting."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from qnn_ep.compiler.padding.layouts import Bucket, Layouts, Placing, Point, size_at
from qnn_ep.compiler.padding.symbols import InputAxis
from qnn_ep.ir.source import Value, array_value
from qnn_ep.ir.source.cpu import ORT_ERRORS, CpuGraph
from qnn_ep.ir.tensor import Array


class Misfit(Exception):
    """A run is not as the padded graph assumes."""


class Run(Placing):
    arrays: dict[str, Array]  # The inputs and the host's values, at their true sizes.
    results: Mapping[str, Array]  # The padded graph's outputs, once it has run.

    def shape(self, layouts: Layouts) -> tuple[int, ...]:
        return tuple(map(self.size, layouts))

    def without_answers(self) -> Run:
        """The same run, but what it remembers goes when it does."""
        run = Run(self.bucket, self.point)
        run.arrays = self.arrays
        return run


Compute: TypeAlias = Callable[[Run], Array]
Guard: TypeAlias = Callable[[Run], bool]


@dataclass(eq=False)
class Padding:
    bucket: Bucket
    symbols: Sequence[InputAxis]
    inputs: Mapping[str, Layouts]
    shapes: Mapping[str, Compute]  # What the Shape nodes of data give, which `host` starts from.
    host: CpuGraph | None
    guards: Sequence[Guard]
    feeds: Mapping[str, Compute]
    constants: Mapping[str, Value]  # Those that padding added to the graph.
    outputs: Mapping[str, Compute]
    # Of `feeds` and `outputs`, those that only pad or cut one value: its name, and the layouts.
    padded_inputs: Mapping[str, tuple[str, Layouts]]
    cut_outputs: Mapping[str, tuple[str, Layouts]]

    def start(self, values: Mapping[str, Value]) -> tuple[Run, dict[str, Value]] | None:
        """With what the padded graph reads. None if it does not serve these inputs."""
        arrays = {name: values[name].tensor for name in self.inputs}
        if any(arrays[name].ndim != len(layouts) for name, layouts in self.inputs.items()):
            return None
        point = tuple(arrays[name].shape[axis] for name, axis in self.symbols)
        shapes = {name: tuple(size_at(n, point) for n in x) for name, x in self.inputs.items()}
        if not self.bucket.takes(point) or any(arrays[x].shape != shapes[x] for x in arrays):
            return None
        if not (run := self.sized(point, values, arrays)):
            return None
        try:
            fed = {name: array_value(name, feed(run)) for name, feed in self.feeds.items()}
        except Misfit:
            return None
        return run, {**values, **self.constants, **fed}

    def sized(
        self, point: Point, values: Mapping[str, Value], arrays: Mapping[str, Array] | None = None
    ) -> Run | None:
        """A run of these sizes, if the guards hold. `arrays` are its inputs, if they are known."""
        run = Run(self.bucket, point)
        try:
            run.arrays = {**(arrays or {}), **self._host_arrays(run, values)}
            return run if all(holds(run) for holds in self.guards) else None
        except Misfit:
            return None

    def _host_arrays(self, run: Run, values: Mapping[str, Value]) -> dict[str, Array]:
        shapes = {name: compute(run) for name, compute in self.shapes.items()}
        given = {**values, **{name: array_value(name, x) for name, x in shapes.items()}}
        try:
            return shapes | (self.host.run(given) if self.host else {})
        except Exception as error:  # The sizes are wrong for the model, or for our guesses.
            if isinstance(error, ORT_ERRORS):
                raise Misfit from None
            raise

    def finish(self, run: Run, results: Mapping[str, Array]) -> dict[str, Array]:
        run.results = results
        return {name: np.asarray(compute(run)) for name, compute in self.outputs.items()}
