"""Gives each value of a runner a slot, by which native steps read and write it."""

from __future__ import annotations

from collections.abc import Iterable

from qnn_ep import _native
from qnn_ep.ir.source import ELEMENT_TYPES, Value
from qnn_ep.ir.tensor import Array


class Slots:
    """The first ones are the fused node's `inputs`."""

    def __init__(self, inputs: Iterable[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(inputs)}
        self.constants: list[_native.Step] = []  # These fill theirs, and come before other steps.

    def __len__(self) -> int:
        return len(self._numbers)

    def of(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def holding(self, value: Value) -> int:
        """If it is a constant that ONNX Runtime does not pass in, the runner keeps it."""
        if value.is_constant and value.name not in self._numbers:
            self.constants.append(_native.Step.constant(typed(value.tensor), self.of(value.name)))
        return self.of(value.name)


def typed(array: Array) -> tuple[int, Array]:
    """As native steps take an array."""
    return ELEMENT_TYPES[array.dtype], array
