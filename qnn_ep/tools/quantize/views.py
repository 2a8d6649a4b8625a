"""What an application sees of an output, where the output's form makes that plain."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from qnn_ep._util.text import count
from qnn_ep.ir.source.kinds import MOVES, PRODUCTS
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.probabilities import SIGMOIDS, probability_makers
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode
from qnn_ep.tools.model.inputs import Feed
from qnn_ep.tools.quantize.criterion import Criterion

_THRESHOLD = 0.5
_MOST_RANKED = 1024  # All their pairs are compared.
_LEAST_EMBEDDING = 32
Tally = tuple[float, ...]  # What a view keeps of one sample.


@dataclass(frozen=True, slots=True)
class Agreement:
    output: str
    measure: str  # top_class, order, cosine, scores_kept or equal.
    value: float  # 1 is full agreement.
    total: int  # The rows, pairs or elements that it is about.
    text: str


@dataclass(eq=False)
class View(ABC):
    output: str

    @abstractmethod
    def tally(self, want: Array, got: Array) -> Tally: ...

    @abstractmethod
    def agreement(self, tallies: Array) -> Agreement:
        """`tallies` has a row for each sample."""

    def _share(self, measure: str, tallies: Array, wording: str) -> Agreement:
        same, total = map(int, tallies.sum(0)[:2])
        text = wording.format(f"{same:,} of {total:,}")
        return Agreement(self.output, measure, same / total if total else 1.0, total, text)


@dataclass(eq=False)
class TopClass(View):
    axis: int

    def tally(self, want: Array, got: Array) -> Tally:
        same = want.argmax(self.axis) == got.argmax(self.axis)
        return same.sum(), same.size

    def agreement(self, tallies: Array) -> Agreement:
        return self._share("top_class", tallies, "the same top class in {} rows")


class Order(View):
    """Of one number for each row. If each sample is one row, the samples are ranked."""

    def tally(self, want: Array, got: Array) -> Tally:
        return *_pairs_in_order(want, got), want.flat[0], got.flat[0]

    def agreement(self, tallies: Array) -> Agreement:
        if not tallies[:, 1].any():
            pooled = np.array([_pairs_in_order(tallies[:, 2], tallies[:, 3])])
            return self._share("order", pooled, "the same order in {} pairs of samples")
        whole = f"{np.sum(tallies[:, 0] == tallies[:, 1]):,} of {count(len(tallies), 'sample')}"
        return self._share("order", tallies, f"the same order in {whole}, and {{}} pairs of rows")


def _pairs_in_order(want: Array, got: Array) -> tuple[int, int]:
    want, got = (x.ravel()[:: -(-x.size // _MOST_RANKED)] for x in (want, got))
    is_above = want[:, None] > want
    return int((is_above & (got[:, None] > got)).sum()), int(is_above.sum())


class Cosine(View):
    def tally(self, want: Array, got: Array) -> Tally:
        a, b = (x.astype(np.float64) for x in (want, got))
        lengths = np.linalg.norm(a, axis=-1) * np.maximum(np.linalg.norm(b, axis=-1), 1e-30)
        cosines = (a * b).sum(-1)[lengths > 0] / lengths[lengths > 0]
        return cosines.min(initial=1), cosines.size

    def agreement(self, tallies: Array) -> Agreement:
        least, rows = float(tallies[:, 0].min()), int(tallies[:, 1].sum())
        text = f"a cosine of at least {np.floor(least * 1e4) / 1e4:.4f} in {count(rows, 'row')}"
        return Agreement(self.output, "cosine", least, rows, text)


@dataclass(eq=False)
class ScoresKept(View):
    criterion: Criterion

    def tally(self, want: Array, got: Array) -> Tally:
        is_score: Array = np.ones(want.shape, bool)
        if want.min() < 0 or want.max() > 1:  # They share the output with other numbers.
            groups = self.criterion.channels(self.output, want)
            is_score = reduce(np.logical_or, groups, ~is_score) & (want <= 1)
        was, now = (x[is_score] > _THRESHOLD for x in (want, got))
        return (was & now).sum(), was.sum(), (now & ~was).sum()

    def agreement(self, tallies: Array) -> Agreement:
        wording = (
            f"{{}} scores over {_THRESHOLD} are kept, and {int(tallies[:, 2].sum()):,} are new"
        )
        return self._share("scores_kept", tallies, wording)


class Equal(View):
    def tally(self, want: Array, got: Array) -> Tally:
        return (want == got).sum(), want.size

    def agreement(self, tallies: Array) -> Agreement:
        return self._share("equal", tallies, "{} elements are equal")


def views_of(graph: OnnxGraph, criterion: Criterion, example: Feed) -> Iterator[View]:
    for name, y in example.items():
        makers, source = probability_makers(name, graph.producers), _source(graph, name)
        is_layer = bool(source and source.op in (*PRODUCTS, "GlobalAveragePool", "LogSoftmax"))
        if y.dtype.kind != "f":
            yield Equal(name)
        elif any(maker.op in SIGMOIDS for maker in makers):
            yield ScoresKept(name, criterion)
        elif y.ndim < 2 or y.size == len(y):
            yield TopClass(name, -1) if makers and y.ndim else Order(name)
        elif makers == [graph.producers.get(name)]:
            yield TopClass(name, makers[0].attributes.get("axis", -1))
        elif y.size and y.min() >= 0 and np.allclose(y.sum(-1), 1):  # A Softmax, spelled out.
            yield TopClass(name, -1)
        elif y.shape[2:] == (1, 1) and (makers or is_layer):
            yield TopClass(name, 1)
        elif y.ndim <= 3 and not (source and source.op in ("Conv", "ConvTranspose")):
            # A last layer makes either logits or a projected embedding.
            yield from [TopClass(name, -1)] * bool(makers or is_layer)
            yield from [Cosine(name)] * (not makers and y.shape[-1] >= _LEAST_EMBEDDING)


def _source(graph: OnnxGraph, name: str) -> OnnxNode | None:
    """The node that computes a tensor, but for moves and a bias."""
    while node := graph.producers.get(name):
        data = [x for x in node.reads if x not in graph.static]
        if not data or not (node.op in MOVES or (node.op == "Add" and len(data) == 1)):
            break
        name = data[0]
    return node


def tallied(views: Sequence[View], expected: Feed, actual: Feed) -> list[Tally | None]:
    """None where there is nothing to compare."""
    pairs = ((view, expected[view.output], actual[view.output]) for view in views)
    return [v.tally(a, b) if a.size and a.shape == b.shape else None for v, a, b in pairs]


def agreements(views: Sequence[View], tallies: Sequence[Sequence[Tally | None]]) -> list[Agreement]:
    """From what `tallied` gave for each sample."""
    columns = ([row[place] for row in tallies if row[place]] for place in range(len(views)))
    pairs = zip(views, columns, strict=True)
    return [view.agreement(np.array(column, float)) for view, column in pairs if column]
