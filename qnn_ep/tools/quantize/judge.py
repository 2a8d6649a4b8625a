"""What the QNN backend makes of a model: its estimate of the cycles, and its results."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, TypeAlias

from qnn_ep.ir import chips
from qnn_ep.ir.tensor import Array
from qnn_ep.options import Options
from qnn_ep.tools.measure.accuracy import worst_float_db
from qnn_ep.tools.measure.cycles import Cost, cost_of
from qnn_ep.tools.measure.runners import Npu
from qnn_ep.tools.measure.subject import Subject
from qnn_ep.tools.model.arithmetic import QUANTIZATION
from qnn_ep.tools.model.inputs import Feed

# Of the float model's outputs and the NPU's, for one sample. Higher is better.
Score: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array]], float]


@dataclass(eq=False)
class Judge:
    """`expected` has the float model's outputs for each of the `samples`."""

    chip: chips.Chip
    samples: Sequence[Feed]
    expected: Sequence[Feed]
    score: Score | None
    options: Options

    def _open(self, model: Path, **options: Any) -> Npu:
        """With all on the NPU that can be, and no repair that could hide a wrong result."""
        subject = Subject(model, self.samples[0], options=self.options.as_text())
        with warnings.catch_warnings(action="ignore"):
            return subject.experiment(offload_graph_io_quantization=False, **options)

    def estimate(self, model: Path) -> Cost:
        soc = chips.with_estimates(self.chip).number
        return cost_of(self._open(model, soc_model=soc, profiling_level="basic"), QUANTIZATION)

    def accuracy(self, model: Path) -> float:
        """The SQNR of the worst output for the worst sample, or the mean of the user's score."""
        npu = self._open(model, soc_model=self.chip.number)
        with warnings.catch_warnings(action="ignore"):
            results = list(map(npu.infer, self.samples))
        if self.score:
            return fmean(map(self.score, self.expected, results))
        return min(map(worst_float_db, self.expected, results))
