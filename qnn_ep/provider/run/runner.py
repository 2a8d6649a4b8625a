"""How a fused node runs for one set of input shapes, or for a bucket of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from qnn_ep import _native
from qnn_ep.backend.program import Port, Variant
from qnn_ep.ir.source import DTYPES, ELEMENT_TYPES, Value
from qnn_ep.ir.source.reading import read_value
from qnn_ep.ir.tensor import Array, DType, Shape
from qnn_ep.provider.check.checked import Checked
from qnn_ep.provider.run.pieces import CpuPiece
from qnn_ep.provider.run.slots import Slots, typed

if TYPE_CHECKING:
    from qnn_ep.compiler.padding.padding import Padding

InPython: TypeAlias = Callable[[Mapping[str, Value]], Mapping[str, Array] | None]


@dataclass(frozen=True, slots=True)
class Signature:
    """The inputs and outputs of a fused node, in ONNX Runtime's order."""

    inputs: Sequence[str]
    outputs: Sequence[str]

    def values(self, tensors: Sequence[Any]) -> dict[str, Value]:
        return _values(self.inputs, tensors)

    def accepting(
        self, name: str, dtype: DType, least: Shape, most: Shape, fixed: bytes | None = None
    ) -> _native.Accepted:
        return _native.Accepted(self.inputs.index(name), ELEMENT_TYPES[dtype], least, most, fixed)

    def accepting_only(self, ports: Mapping[str, Port]) -> list[_native.Accepted]:
        return [
            self.accepting(name, port.dtype, port.shape, port.shape, port.fixed)
            for name, port in ports.items()
            if name in self.inputs
        ]


class Runner:
    """It lists the steps for the native table: the host's, the graph's, and the host's again.

    `constants` are those that the graph's CPU nodes read, unless they are inputs of the fused node.
    """

    def __init__(
        self,
        key: int,
        signature: Signature,
        checked: Checked,
        constants: Mapping[str, Value],
        padding: Padding | None = None,
        keyed: frozenset[str] = frozenset(),
    ) -> None:
        self.key, self.checked, self.constants, self.padding = key, checked, constants, padding
        self.is_pinned = False  # It is never evicted.
        # Caches with their outputs. A run in which one is bound to the other is turned down.
        self.buffers: Mapping[str, str] = {}
        self._signature, self._slots = signature, Slots(signature.inputs)
        self._built_for: tuple[object, ...] = ()
        self._before: list[_native.Step] = []
        self._after: list[_native.Step] = []
        self._outputs = {name: self._slots.of(name) for name in signature.outputs}
        if not padding:
            self._accepted = signature.accepting_only(checked.inputs)
            return
        from qnn_ep.provider.run.host_steps import host_steps

        self._accepted = [
            signature.accepting(name, DTYPES[padding.before.values[name].element_type], *limits)
            for name, limits in padding.shapes.items()
        ]
        self._before, self._after = host_steps(padding, keyed, self._slots)
        for name, made in padding.outputs.items():
            if made not in padding.shapes:  # An input is copied, to the output's own slot.
                self._outputs[name] = self._slots.holding(padding.before.values[made])

    @property
    def is_outdated(self) -> bool:
        """Whether a check has changed something since `native` was last called."""
        return self._built_for != self._state

    @property
    def _state(self) -> tuple[object, ...]:
        checked = self.checked
        return checked.is_on_trial, checked.is_guarded, checked.pieces, checked.trust

    def native(self, on_trial: InPython, in_doubt: InPython) -> _native.Runner:
        """As things stand. The functions run the graph on trial, and when the guard objects."""
        checked, slots, self._built_for = self.checked, self._slots, self._state
        if checked.is_on_trial:
            steps = [self._python_step(on_trial)]
        else:
            steps = list(map(self._piece_step, checked.pieces.steps))
            if checked.is_guarded or checked.may_overflow:
                steps = [_native.Step.guarded(steps, self._guard(), self._python_step(in_doubt))]
        pairs = [(slots.of(past), slots.of(present)) for past, present in self.buffers.items()]
        unbound = [_native.Step.unbound(pairs)] if pairs else []
        steps = [*slots.constants, *unbound, *self._before, *steps, *self._after]
        return _native.Runner(
            self.key, self._accepted, steps, len(slots), [*self._outputs.values()]
        )

    def _guard(self) -> _native.Guard | None:
        """Its probes read the fused node's own inputs, which have no padding."""
        trust, probes = self.checked.trust, self.checked.findings.probes or ()
        if not self.checked.is_guarded:
            return None
        inputs, watches = (
            [(self._slot(name), least, most) for name, (least, most) in limits.items()]
            for limits in (trust.input_limits, trust.watches)
        )
        probed = [(self._slots.of(probe.name), bytes.fromhex(probe.rows)) for probe in probes]
        spot_check = trust.runs, trust.seconds, trust.fingerprint
        return _native.Guard(probed, trust.regions, inputs, watches, spot_check)

    def _slot(self, name: str) -> int:
        """Of a value of the checked graph, whose names are its own if it is padded."""
        if name in self.constants:
            return self._slots.holding(self.constants[name])
        value = self.padding and self.padding.graph.values.get(name)
        if not self.padding or (value and value.is_constant):
            return self._slots.of(name)
        if name in self.padding.graph.inputs:
            return self._slots.holding(self.padding.before.values[self.padding.host_names[name]])
        return self._slots.of(self.padding.host_names.get(name, f"{name} padded"))

    def _piece_step(self, piece: Variant | CpuPiece) -> _native.Step:
        if isinstance(piece, CpuPiece):
            fed, model = piece.serialized
            inputs, outputs = ([(x, self._slot(x)) for x in side] for side in (fed, piece.outputs))
            return _native.Step.cpu(model, inputs, outputs, 0)
        checked = self.checked
        # Unless something may read the inputs later, a graph can write to buffers bound to them.
        is_doubted = checked.is_guarded or checked.may_overflow
        is_alone = not (self.padding or is_doubted or checked.pieces.steps[1:])
        reads, results = (list(map(self._slot, side)) for side in (piece.reads, piece.outputs))
        return _native.Step.graph(checked.program(piece), reads, results, is_alone)

    def _python_step(self, function: InPython) -> _native.Step:
        given = self._signature.inputs
        fed = self.padding.graph.inputs if self.padding else ()
        inputs = [*range(len(given)), *map(self._slot, fed)]
        call = partial(_call, function, self.constants, [*given, *fed], self.checked.outputs)
        return _native.Step.python(call, inputs, list(map(self._slot, self.checked.outputs)))


def _call(
    function: InPython,
    constants: Mapping[str, Value],
    inputs: Sequence[str],
    outputs: Sequence[str],
    tensors: Sequence[Any],
) -> list[tuple[int, Array]] | None:
    results = function({**constants, **_values(inputs, tensors)})
    return None if results is None else [typed(results[name]) for name in outputs]


def _values(names: Sequence[str], tensors: Sequence[Any]) -> dict[str, Value]:
    return {name: read_value(name, 0, None, x) for name, x in zip(names, tensors, strict=True)}
