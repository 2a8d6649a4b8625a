"""What the QNN backend makes of a model: its estimate of the cycles, and its results."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeAlias

import onnxruntime as ort

from qnn_ep.api import provider_of
from qnn_ep.backend.profile import ESTIMATED_CYCLES, UNCOSTED_OPS
from qnn_ep.ir import chips
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.measure.sensitivity import worst_sqnr
from qnn_ep.tools.measure.subject import Feed, Subject
from qnn_ep.tools.measure.trial import timed_run
from qnn_ep.tools.model.arithmetic import QUANTIZATION

# Of the float model's outputs and the NPU's, for one sample. Higher is better.
Score: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array]], float]


class Estimate(NamedTuple):
    cycles: int
    uncosted_ops: int
    cpu_nodes: int


@dataclass(eq=False)
class Judge:
    """`expected` has the float model's outputs for each of the `samples`."""

    chip: chips.Chip
    samples: Sequence[Feed]
    expected: Sequence[Feed]
    score: Score | None
    options: Mapping[str, object]

    def _open(self, model: Path, **options: object) -> ort.InferenceSession:
        """With all on the NPU that can be, and no repair that could hide a wrong result."""
        subject = Subject(model, self.samples[0], options=self.options)
        with warnings.catch_warnings(action="ignore"):
            return subject.experiment(offload_graph_io_quantization=False, **options)

    def estimate(self, model: Path) -> Estimate:
        soc = chips.with_estimates(self.chip).number
        session = self._open(model, soc_model=soc, profiling_level="basic")
        provider = provider_of(session)
        events = provider.take_events()
        cycles, uncosted = (
            sum(e.value for e in events if e.type == t) for t in (ESTIMATED_CYCLES, UNCOSTED_OPS)
        )
        on_cpu = sum(refusal.node.op not in QUANTIZATION for refusal in provider.refusals())
        return Estimate(cycles, uncosted, on_cpu)

    def accuracy(self, model: Path) -> float:
        """The SQNR of the worst output for the worst sample, or the mean of the user's score."""
        session = self._open(model, soc_model=self.chip.number)
        with warnings.catch_warnings(action="ignore"):
            results = [timed_run(session, feed)[0] for feed in self.samples]
        if self.score:
            return fmean(map(self.score, self.expected, results))
        return min(map(worst_sqnr, self.expected, results))
