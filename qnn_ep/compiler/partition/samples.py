"""Sample shapes for a graph's inputs: those that the user names, and guesses."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import OptionError
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.tensor import Shape, Tensor

Sample: TypeAlias = dict[str, Shape]

# Sizes to try for an open axis: a short sequence, an image's side, and a second of sound.
_GUESSED_SIZES = (32, 224, 16000)
_MAX_DOUBLED = 4  # Each symbol that is tried at twice the size costs one more lowering.
_LONGEST_OPERAND = 8  # A shape, or a list of axes, is no longer.


def open_inputs(graph: SourceGraph) -> list[Value]:
    """The values from outside the graph whose rank is known and whose sizes are not."""
    outside = (v for name, v in graph.values.items() if name not in graph.producers)
    return [value for value in outside if value.shape is not None and value.static_shape is None]


def named_sample(graph: SourceGraph, given: Mapping[str, Shape]) -> Sample:
    """`given` maps a symbol to one size, or an input to its whole shape."""
    inputs = {value.name: value for value in open_inputs(graph)}
    symbols = {
        s for value in inputs.values() for s in value.shape or () if isinstance(s, str) and s
    }
    sizes, sample = {}, {}
    for name, shape in given.items():
        if name in symbols and len(shape) == 1:
            sizes[name] = shape[0]
        elif name in graph.inputs and _fits(graph.values[name], shape):
            sample[name] = shape
            sizes |= sizes_of(graph.values[name], shape)
        elif name in graph.inputs:
            raise OptionError(f"precompile_shapes: the input '{name}' cannot be {list(shape)}")
        else:
            hint = did_you_mean(name, [*symbols, *inputs])
            raise OptionError(f"precompile_shapes: no dimension or input is named '{name}'{hint}")
    for name, value in inputs.items():
        resolved = sample.get(name) or resolve_symbols(value, sizes)
        if resolved is None:
            raise OptionError(f"precompile_shapes leaves '{name}' open: {list(value.shape or ())}")
        sample[name] = resolved
    return sample


def sample_for_body(body: SourceGraph, given: Mapping[str, Shape]) -> Sample:
    """What `given` says of the outer values that a subgraph reads. It may say nothing of some."""
    inputs = open_inputs(body)
    sizes = {name: shape[0] for name, shape in given.items() if len(shape) == 1}
    sample = {v.name: given[v.name] for v in inputs if v.name in given and _fits(v, given[v.name])}
    for name, shape in sample.items():
        sizes |= sizes_of(body.values[name], shape)
    resolved = {value.name: resolve_symbols(value, sizes) for value in inputs}
    return {name: shape for name, shape in resolved.items() if shape is not None} | sample


def guessed_samples(graph: SourceGraph, known: Sample) -> list[Sample]:
    """A batch of 1, with all other sizes equal; also with one doubled, as for past + new tokens.

    Last come those that take an input with a fixed last axis for a state, whose sizes are batches.
    """
    inputs = open_inputs(graph)
    told = {s: n for x, shape in known.items() for s, n in sizes_of(graph.values[x], shape).items()}
    shapes = [value.shape or () for value in inputs]
    inner = dict.fromkeys(s for shape in shapes for s in shape[1:] if isinstance(s, str))
    guesses = [(size, "?") for size in _GUESSED_SIZES[: None if inner else 1]]
    if len(inner) > 1:
        guesses[1:1] = [(_GUESSED_SIZES[0], symbol) for symbol in list(inner)[:_MAX_DOUBLED]]
    if inner and any(node.op == "If" for node in graph.nodes):
        guesses.append((1, "?"))  # What exporters test for, before they squeeze an axis.
    found: list[Sample] = []
    for has_states, (size, doubled) in itertools.product((False, True), guesses):
        long = [
            s for x in shapes if not (has_states and _ends_fixed(x)) for s in x[1:] if s in inner
        ]
        sizes = dict.fromkeys(map(str, long), size) | {doubled: 2 * size} | told
        sample = {v.name: _guess(v.shape or (), sizes, has_states) for v in inputs} | known
        if sample not in found and (doubled == "?" or not has_states):
            found.append(sample)
    return found


def guessed_operands(operand: Tensor, data: Shape, outputs: Sequence[Shape]) -> Iterator[Tensor]:
    """Values of a short operand that might turn the shape `data` into `outputs`."""
    if operand.rank > 1 or operand.size > _LONGEST_OPERAND:
        return
    first, rank = outputs[0], max(len(data), len(outputs[0]))
    # Half an element more, so that rounding down gives the size.
    factors = tuple(
        1.0 if new == old else (new + 0.5) / (old or 1)
        for old, new in zip(data, first, strict=False)
    )
    trailing = factors[-operand.size :]
    guesses: list[tuple[float, ...]] = [trailing, trailing[::-1]] if operand.size > 1 else []
    if not operand.is_float:
        guesses = [first[-operand.size :], *zip(*outputs, strict=False), tuple(map(int, factors))]
        guesses += itertools.combinations(range(min(rank, _LONGEST_OPERAND)), operand.size)
    for values in dict.fromkeys(guesses):
        if len(values) == operand.size:
            array = np.array(values, operand.dtype).reshape(operand.shape)
            yield Tensor(operand.shape, operand.dtype, data=array)


def resolve_symbols(value: Value, sizes: Mapping[str, int]) -> Shape | None:
    if value.shape is None:
        return None
    resolved = [_evaluate(s, sizes) if isinstance(s, str) else s for s in value.shape]
    return None if None in resolved else tuple(size or 0 for size in resolved)


def sizes_of(value: Value, shape: Shape) -> dict[str, int]:
    declared = zip(value.shape or shape, shape, strict=True)
    return {symbol: size for symbol, size in declared if isinstance(symbol, str) and symbol}


def _ends_fixed(shape: tuple[int | str, ...]) -> bool:
    return isinstance(shape[-1], int)


def _guess(shape: tuple[int | str, ...], sizes: Mapping[str, int], has_states: bool) -> Shape:
    def size_of(axis: int, size: int | str) -> int:
        if isinstance(size, int):
            return size
        if not size and (axis == 0 or (has_states and _ends_fixed(shape))):
            return 1
        return _evaluate(size, sizes, summed_first=True) or 1

    return tuple(size_of(axis, size) for axis, size in enumerate(shape))


def _evaluate(symbol: str, sizes: Mapping[str, int], summed_first: bool = False) -> int | None:
    """Exporters name some dimensions by a sum, such as `past + 1`."""
    terms = [int(t) if t.isdecimal() else sizes.get(t) for t in re.split(r"\s*\+\s*", symbol)]
    total = None if None in terms else sum(term or 0 for term in terms)
    return total if summed_first and total is not None else sizes.get(symbol, total)


def _fits(value: Value, shape: Shape) -> bool:
    declared = shape if value.shape is None else value.shape
    return len(declared) == len(shape) and all(
        isinstance(size, str) or size == given for size, given in zip(declared, shape, strict=True)
    )
