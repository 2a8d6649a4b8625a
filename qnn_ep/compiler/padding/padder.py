"""What the rules of `rules/` write a padded graph with."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qnn_ep.compiler.fusions.masks import is_absorbed
from qnn_ep.compiler.padding.host import FLOAT64, INT64, HostGraph
from qnn_ep.compiler.padding.layouts import Bucket, Layout, Layouts
from qnn_ep.compiler.padding.observation import Observation
from qnn_ep.compiler.padding.symbols import History, Symbols
from qnn_ep.compiler.registry import require
from qnn_ep.errors import Unsupported
from qnn_ep.ir.source import ELEMENT_TYPES, SourceGraph, SourceNode, Value, array_value
from qnn_ep.ir.tensor import HALF_MAX, INT32, Array, DType


class Padded(NamedTuple):
    """A value of the padded graph.

    While the padding `has_copies` of what true inputs give, it is as finite as the true elements
    are. One that `ends_in_zeros` has zeros in the padding of its last axis instead.
    """

    name: str
    layouts: Layouts
    has_copies: bool = True
    ends_in_zeros: bool = False

    @property
    def is_plain(self) -> bool:
        return self.has_copies and not self.ends_in_zeros


class Feed(NamedTuple):
    value: str  # The host's.
    requirements: Sequence[str]  # They count only if the padded graph reads it.


class Padder:
    """A rule reads values by their names in `source`. It raises `Unsupported` to decline.

    `of_sizes` are the values that follow from sizes alone. The host computes those.
    """

    def __init__(
        self,
        source: SourceGraph,
        of_sizes: Collection[str],
        observations: Sequence[Observation],
        symbols: Symbols,
        bucket: Bucket,
    ) -> None:
        self.source, self.symbols, self.bucket = source, symbols, bucket
        self._of_sizes, self._observations = of_sizes, observations
        self.host = HostGraph(source, bucket, symbols.axes)
        self.nodes: list[SourceNode] = []
        self.values = {name: v for name, v in source.values.items() if v.is_constant}
        self.feeds: dict[str, Feed] = {}  # The inputs of the padded graph.
        self.handed: dict[str, str] = {}  # Its outputs, with the host's names for them.
        self.results: dict[str, Padded] = {}  # Of the source's nodes.
        self.assembled: dict[str, str] = {}  # Outputs that the host puts together, with its names.
        self.label = ""  # New nodes go by that of the node that they serve.
        self._made: dict[Hashable, Padded] = {}
        self._makers: dict[str, SourceNode] = {}
        self._numbers = itertools.count()

    # Reading the source graph.

    def dtype(self, name: str) -> DType:
        dtype = (self.values.get(name) or self.source.values[name]).dtype
        if dtype is None:
            raise Unsupported(f"'{name}' has a type that cannot be padded")
        return dtype

    def is_on_host(self, name: str) -> bool:
        """Whether its elements are known before the NPU runs, and do not depend on any data."""
        return name in self._of_sizes or self.source.values[name].is_constant

    def is_fed(self, name: str) -> bool:
        """Whether the host hands it over, and so can lay it out in any way."""
        return name in self._of_sizes or name in self.source.inputs

    def layout_for(self, history: History) -> Layout:
        layout = self.symbols.find(history)
        if layout is None:
            raise Unsupported("it has a size that does not follow from the sizes of the inputs")
        return layout

    def layouts(self, name: str) -> Layouts:
        if name in self.results:
            return self.results[name].layouts
        return tuple(map(self.layout_for, self.symbols.histories(name)))

    def padded_axes(self, name: str) -> list[int]:
        return [axis for axis, x in enumerate(self.layouts(name)) if self.bucket.is_padded(x)]

    def observed(self, name: str) -> list[Array]:
        """The elements of an operand such as a shape, in each observed run."""
        require(self.is_on_host(name), f"'{name}' is known only in a run")
        if name in self._of_sizes:
            return [each.arrays[name] for each in self._observations]
        return [self.source.values[name].tensor] * len(self._observations)

    def on_host(self, name: str) -> str:
        """The host's name for a value at its true size. The NPU hands it out if it must."""
        if self.is_fed(name) or self.is_on_host(name):
            return self.host.name(name)
        return self.handed_out(self.operand(name))

    def is_fixed(self, name: str) -> bool:
        first, *others = self.observed(name)
        return all(x is first or np.array_equal(x, first) for x in others)

    def fixed(self, name: str) -> Array:
        """An operand that must be the same in every run."""
        require(self.is_fixed(name), f"'{name}' changes with the sizes")
        return self.pinned(name)

    def pinned(self, name: str) -> Array:
        """An operand as it is now. The padded graph serves only runs in which it is the same."""
        array = np.array(self.observed(name)[-1])
        if name in self._of_sizes:
            self.host.require_same(self.host.name(name), self.host.constant(array))
        return array

    def entries(self, name: str) -> list[History]:
        """Of a list of sizes."""
        return list(zip(*(x.reshape(-1).tolist() for x in self.observed(name)), strict=True))

    # Requirements.

    def expect(self, name: str, entries: Iterable[Layout]) -> None:
        """In every run, this list of sizes must have the true sizes of `entries`."""
        if name in self._of_sizes:
            given = self.host.flat(self.host.cast(self.host.name(name), INT64))
            self.host.require(self.host.Equal(given, self.host.shape(entries)))

    def equate(self, first: Layout, second: Layout) -> None:
        if first != second:
            are_equal = self.symbols.history_of(first) == self.symbols.history_of(second)
            require(are_equal, "it broadcasts or combines sizes that change apart")
            self.host.require(self.host.Equal(self.host.size(first), self.host.size(second)))

    # Operands.

    def operand(self, name: str, layouts: Layouts | None = None) -> Padded:
        """A value of the source graph, in these layouts, or else in its own."""
        own = self.layouts(name)
        wanted = own if layouts is None else layouts
        if name in self._of_sizes and self.is_fixed(name):
            make = lambda: self.constant(self.pinned(name))  # noqa: E731
            return self.arranged(self.once(self.host.name(name), make), wanted)
        if self.is_fed(name):
            return self.once((self.host.name(name), wanted), lambda: self._fed(name, wanted))
        return self.arranged(self.results.get(name) or Padded(name, own), wanted)

    def _fed(self, name: str, layouts: Layouts) -> Padded:
        host, maker, dtype = self.host, self.source.producers.get(name), self.dtype(name)
        padded = host.pad(host.name(name), layouts)
        requirements = self.has_shape(name, layouts)
        is_bounded = maker and dtype.kind != "b" and not is_absorbed(self.source, maker)
        if is_bounded and 0 not in self.bucket.shape(layouts):
            # As a constant it would be declined, if the NPU cannot hold it.
            limit = HALF_MAX if dtype.kind == "f" else np.iinfo(np.int32).max
            largest = host.ReduceMax(host.Abs(host.cast(host.flat(padded), FLOAT64)))
            requirements.append(host.Not(host.Greater(largest, np.array(limit, FLOAT64))))
        return self.feed(
            padded, layouts, dtype, None if name in self.values else name, requirements
        )

    def has_shape(self, name: str, layouts: Layouts) -> list[str]:
        """The requirement, unless it goes without saying."""
        is_fixed_input = name in self.source.inputs and all(isinstance(n, int) for n in layouts)
        if not layouts or (is_fixed_input and layouts == self.layouts(name)):
            return []
        return [self.host.Equal(self.host.Shape(self.host.name(name)), self.host.shape(layouts))]

    def arranged(self, x: Padded, layouts: Layouts) -> Padded:
        for axis, (own, wanted) in enumerate(zip(x.layouts, layouts, strict=True)):
            self.equate(own, wanted)
            if not self.bucket.are_alike(own, wanted):
                x = self.with_copies(x, axis, wanted)
        return x._replace(layouts=layouts)

    def with_copies(self, x: Padded, axis: int, layout: Layout) -> Padded:
        """Laid out anew. Each element of the axis's padding repeats the true one before it."""
        own = x.layouts[axis]
        indices = self.feed_indices(self.host.places(own), (layout,))
        return self.gathered(x, axis, indices)

    def gathered(self, x: Padded, axis: int, indices: Padded) -> Padded:
        layouts = (*x.layouts[:axis], *indices.layouts, *x.layouts[axis + 1 :])

        def make() -> Padded:
            y = self.emit("Gather", [x, indices], layouts, axis=axis)
            return self.requantized(y, x)._replace(has_copies=x.is_plain)

        return self.once((x.name, axis, indices.name), make)

    def filled(self, x: Padded, axes: Iterable[int], value: float = 0) -> Padded:
        """With `value` in the padding of these axes."""
        rank = len(x.layouts)
        padded = {axis % rank for axis in axes if self.bucket.is_padded(x.layouts[axis])}
        padded -= {rank - 1} if x.ends_in_zeros and not value else set()
        if not padded:
            return x

        def make() -> Padded:
            is_true = self.is_true(tuple(n if a in padded else 1 for a, n in enumerate(x.layouts)))
            fill = self.constant(np.array(value, self.dtype(x.name)))
            y = self.emit("Where", [is_true, x, fill], x.layouts, self.dtype(x.name))
            # The range of a quantized tensor holds zero, and perhaps no other fill.
            return (y if value else self.requantized(y, x))._replace(has_copies=False)

        return self.once((x.name, frozenset(padded), value), make)

    def is_true(self, layouts: Layouts) -> Padded:
        """False in the padding."""
        flags = self.host.constant(np.ones(self.bucket.shape(1 for _ in layouts), bool))
        for axis, layout in enumerate(layouts):
            if layout != 1:
                shape = [-1] + [1] * (len(layouts) - axis - 1)
                flags = self.host.And(flags, self.host.Reshape(self.host.is_true(layout), shape))
        return self.feed(flags, layouts, np.dtype(bool))

    def requantized(self, y: Padded, like: Padded) -> Padded:
        """If `like` is dequantized then so is the result, so that its reader stays quantized."""
        maker = self.dequantizer(like)
        if maker is None:
            return y
        stored, *encoding = filter(None, maker.inputs)
        parameters = [Padded(name, ()) for name in encoding]
        integers = self.emit("QuantizeLinear", [y, *parameters], y.layouts, self.dtype(stored))
        return self.emit("DequantizeLinear", [integers, *parameters], y.layouts, self.dtype(y.name))

    def dequantizer(self, x: Padded) -> SourceNode | None:
        maker = self._makers.get(x.name)
        if not maker or maker.op != "DequantizeLinear" or len(maker.reads) != 3:
            return None
        is_narrow = self.dtype(maker.inputs[0]).itemsize <= 2
        return maker if is_narrow and self.values[maker.inputs[1]].shape in ((), (1,)) else None

    # Writing the padded graph.

    def once(self, key: Hashable, make: Callable[[], Padded]) -> Padded:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, array: Array) -> Padded:
        name = self._new_name()
        self.values[name] = replace(array_value(name, array), is_constant=True)
        return Padded(name, array.shape)

    def capacities(self, layouts: Iterable[Layout]) -> Padded:
        """A list of sizes, as an operand."""
        return self.constant(np.array(self.bucket.shape(layouts), np.int64))

    def feed(
        self,
        value: str,
        layouts: Layouts,
        dtype: DType,
        name: str | None = None,
        requirements: Sequence[str] = (),
    ) -> Padded:
        """An input that the host has computed as `value`, padding and all."""

        def make() -> Padded:
            declared = self._declare(name or self._new_name(), layouts, dtype)
            self.feeds[declared] = Feed(self.host.cast(value, dtype), requirements)
            return Padded(declared, layouts)

        return self.once(("feed", value, layouts, dtype), make)

    def feed_indices(self, value: str, layouts: Layouts, dtype: DType = INT32) -> Padded:
        """The host's `value` has them at their true shape."""
        host = self.host
        has_shape = [host.Equal(host.Shape(value), host.shape(layouts))] if layouts else []
        return self.feed(host.pad(value, layouts), layouts, dtype, None, has_shape)

    def emit(
        self,
        op: str,
        operands: Sequence[Padded],
        layouts: Layouts,
        dtype: DType | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> Padded:
        """By default it has the type of the first operand."""
        name = self._declare(self._new_name(), layouts, dtype or self.dtype(operands[0].name))
        inputs = tuple(x.name for x in operands)
        self._add(SourceNode(op, inputs, (name,), attributes, domain, name=self.label))
        return Padded(name, layouts, all(x.is_plain for x in operands))

    def keep(
        self,
        node: SourceNode,
        operands: Sequence[Padded | None],
        *layouts: Layouts,
        **attributes: Any,
    ) -> Padded:
        """The node on other operands, with these layouts of its outputs. Returns the first.

        The last layouts also hold for any further outputs.
        """
        outputs = tuple(name and self._unused(name) for name in node.outputs)
        is_plain = all(x.is_plain for x in operands if x)
        for place, (old, new) in enumerate(zip(node.outputs, outputs, strict=True)):
            if old:
                own = layouts[min(place, len(layouts) - 1)]
                self._declare(new, own, self.dtype(old))
                self.results[old] = Padded(new, own, is_plain)
        inputs, changed = tuple(x.name if x else "" for x in operands), node.attributes | attributes
        self._add(
            replace(node, inputs=inputs, outputs=outputs, attributes=changed, name=self.label)
        )
        return self.results[next(filter(None, node.outputs))]

    def handed_out(self, x: Padded) -> str:
        """Makes it an output of the padded graph. Gives the host's name for it, once it is cut."""
        y = x
        if x.name not in self._makers:  # An output needs a node that makes it.
            y = self.once(("output", x.name), lambda: self.emit("Identity", [x], x.layouts))
        self.handed[y.name] = self.host.result(self.values[y.name])
        return self.host.cut(self.handed[y.name], x.layouts)

    def operands(self, names: Iterable[str]) -> list[Padded | None]:
        return [self.operand(name) if name else None for name in names]

    def unpadded(self, names: Iterable[str]) -> list[Padded | None]:
        """Operands that have no padding, such as weights or a list of axes."""
        found: list[Padded | None] = []
        for name in names:
            if name in self._of_sizes:
                require(not self.padded_axes(name), f"the size of '{name}' changes")
                found.append(self.constant(self.pinned(name)))
            else:
                require(not name or not self.padded_axes(name), f"the size of '{name}' changes")
                found.append(self.operand(name) if name else None)
        return found

    def _add(self, node: SourceNode) -> None:
        self.nodes.append(node)
        self._makers |= dict.fromkeys(node.outputs, node)

    def _declare(self, name: str, layouts: Layouts, dtype: DType) -> str:
        self.values[name] = Value(name, ELEMENT_TYPES[dtype], dtype, self.bucket.shape(layouts))
        return name

    def _unused(self, name: str) -> str:
        return self._new_name() if name in self.values else name

    def _new_name(self) -> str:
        return f"qnn_ep/padding {next(self._numbers)}"
