"""What changing one tensor does to a model's outputs, with all else left exact."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir
from onnx_ir.tape import Tape

from qnn_ep.ir.tensor import FLOAT32, Array, DType
from qnn_ep.tools.measure.accuracy import noise_of, worst_float_db
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.model.editing import OURS, cloned, declare, forget_shapes, serialized
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import Feed

_LEAST_DB = -30.0  # For a result that is not finite, or has another shape.


class Rounding(NamedTuple):
    """To a whole number of steps, from `least` to `most`."""

    step: float
    least: float
    most: float

    @classmethod
    def covering(cls, low: float, high: float, bits: int) -> Rounding:
        step = max(high - low, 1e-4) / (2**bits - 1)
        return cls(step, round(low / step), round(low / step) + 2**bits - 1)

    def __call__(self, x: Array) -> Array:
        return np.asarray(
            np.clip(np.rint(x / self.step), self.least, self.most) * self.step, x.dtype
        )


# By tensor: how to round it, or the array to take its place.
Changes: TypeAlias = Mapping[str, Rounding | Array]


class Disturbed(Cpu):
    """One session on the CPU provider, in which each run can change other tensors.

    Those in `rounded` can be rounded. Those in `replaced`, which has their types, can be replaced.
    """

    def __init__(
        self, graph: OnnxGraph, rounded: Iterable[str], replaced: Mapping[str, DType]
    ) -> None:
        self._computed = graph.producers.keys()
        model, values = cloned(graph)
        model.ir_version = max(model.ir_version, 4)  # From then on, an input can have a default.
        forget_shapes(model)
        for name in filter(self._computed.__contains__, dict.fromkeys(rounded)):
            _add_switch(model.graph, values[name], FLOAT32, _rounded)
        for name, dtype in replaced.items():
            if name in self._computed:
                _add_switch(model.graph, values[name], dtype, _replaced)
            elif not values[name].is_graph_input():
                weights = values[name]
                weights.dtype = graph.initializers[name].dtype
                weights.shape = onnx_ir.Shape(graph.initializers[name].shape.numpy())
                model.graph.inputs.append(weights)
        super().__init__(serialized(model, graph))

    def infer(self, feed: Mapping[str, Array], changes: Changes | None = None) -> Feed:
        fed = dict(feed)
        for name, change in (changes or {}).items():
            if name not in self._computed:
                fed[name] = change(fed[name]) if isinstance(change, Rounding) else change
                continue
            fed[f"{OURS}if/{name}"] = np.array(True)
            if isinstance(change, Rounding):
                fed |= {
                    f"{OURS}{k}/{name}": np.array(x, FLOAT32) for k, x in change._asdict().items()
                }
            else:
                fed[f"{OURS}replacement/{name}"] = change
        return super().infer(fed)


# Adds an input that need not be fed, given its role and its type.
_AddInput: TypeAlias = Callable[[str, DType], onnx_ir.Value]
_Change: TypeAlias = Callable[[Tape, onnx_ir.Value, DType, _AddInput], onnx_ir.Value]


def _rounded(tape: Tape, x: onnx_ir.Value, dtype: DType, add_input: _AddInput) -> onnx_ir.Value:
    step, least, most = (add_input(role, dtype) for role in Rounding._fields)
    steps = tape.op("Round", [tape.op("Div", [x, step])])
    return tape.op("Mul", [tape.op("Min", [tape.op("Max", [steps, least]), most]), step])


def _replaced(tape: Tape, x: onnx_ir.Value, dtype: DType, add_input: _AddInput) -> onnx_ir.Value:
    replacement = add_input("replacement", dtype)
    replacement.shape = None
    return tape.op("Identity", [replacement])


def _add_switch(graph: onnx_ir.Graph, exact: onnx_ir.Value, dtype: DType, change: _Change) -> None:
    """Puts an If after a tensor. Unlike Where, it takes every element type in every opset."""
    name, kind = exact.name, onnx_ir.TensorType(onnx_ir.DataType.from_numpy(dtype))

    def add_input(role: str, dtype: DType) -> onnx_ir.Value:
        default = np.zeros((), dtype)
        value = onnx_ir.Value(name=f"{OURS}{role}/{name}", const_value=onnx_ir.tensor(default))
        declare(value, default)
        graph.inputs.append(value)
        graph.register_initializer(value)
        return value

    def branch(role: str, build: Callable[[Tape], onnx_ir.Value]) -> onnx_ir.Graph:
        result = build(tape := Tape())
        result.type = kind
        for number, node in enumerate(tape.nodes):  # No name may repeat one of the outer graph.
            node.outputs[0].name = f"{OURS}{role}{number}/{name}"
        return onnx_ir.Graph([], [result], nodes=tape.nodes, name=role)

    chosen = onnx_ir.Value(name=name, type=exact.type, shape=exact.shape)
    exact.replace_all_uses_with(chosen, replace_graph_outputs=True)
    exact.name, exact.shape = f"{OURS}exact/{name}", None
    branches = {
        "then_branch": branch("then", lambda tape: change(tape, exact, dtype, add_input)),
        "else_branch": branch("else", lambda tape: tape.op("Identity", [exact])),
    }
    flag = add_input("if", np.dtype(bool))
    graph.append(onnx_ir.node("If", [flag], branches, outputs=[chosen], name=f"{OURS}if/{name}"))


# Takes the exact outputs, and gives a function that tells the SQNR of others.
Comparer: TypeAlias = Callable[[Feed], Callable[[Feed], float]]


class Sensitivity:
    """Measures how much rounding the float32 `tensors`, or replacing the `constants`, harms."""

    def __init__(
        self,
        graph: OnnxGraph,
        tensors: Iterable[str],
        constants: Iterable[str],
        against: Comparer = lambda exact: partial(worst_float_db, exact),
    ) -> None:
        self._model = Disturbed(graph, tensors, dict.fromkeys(constants, FLOAT32))
        self._against = against

    def on(self, samples: Sequence[Feed]) -> Callable[[Changes], float]:
        """Gives the noise of some changes in the worst output, as the mean over the samples."""
        judged = [(feed, self._against(self._model.infer(feed))) for feed in samples]

        def noise(changes: Changes) -> float:
            arrays = {
                n: np.asarray(x, FLOAT32) for n, x in changes.items() if type(x) is not Rounding
            }
            found = (db(self._model.infer(feed, {**changes, **arrays})) for feed, db in judged)
            return fmean(noise_of(max(each, _LEAST_DB)) for each in found)

        return noise
