"""What rounding one tensor does to the outputs of a float model, with all else left exact."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qnn_ep.ir.sqnr import sqnr
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.graph import OnnxGraph

_OURS = "qnn_ep.sensitivity/"
_MOST_NOISE = 1e3  # For a result that is not finite, or has another shape.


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


def judged_outputs(outputs: Mapping[str, Array]) -> list[str]:
    """Indices and flags count only in a model that has no other outputs."""
    numbers = [name for name, y in outputs.items() if y.dtype.kind in "biuf"]
    return [name for name in numbers if outputs[name].dtype.kind == "f"] or numbers


def worst_sqnr(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> float:
    return min(sqnr(expected[name], actual[name]) for name in judged_outputs(expected))


class Sensitivity:
    """One session, in which any of the float32 `tensors` and `constants` can be changed."""

    def __init__(
        self,
        graph: OnnxGraph,
        tensors: Iterable[str],
        constants: Iterable[str],
        samples: Sequence[Mapping[str, Array]],
    ) -> None:
        self._samples, self._inputs = samples, set(samples[0])
        self._session = graph.on_cpu(_with_roundings(graph, tensors, constants))
        self._exact = [self._run(feed) for feed in samples]

    def _run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        results = zip(self._session.get_outputs(), self._session.run(None, feed), strict=True)
        return {info.name: y for info, y in results if isinstance(y, np.ndarray)}

    def noise(self, roundings: Mapping[str, Rounding], constants: Mapping[str, Array]) -> float:
        """The error's energy over the signal's, in the worst output. Noises add up."""
        total = 0.0
        for sample, exact in zip(self._samples, self._exact, strict=True):
            feed = {**sample, **{name: np.asarray(x, np.float32) for name, x in constants.items()}}
            for name, rounding in roundings.items():
                if name in self._inputs:
                    feed[name] = rounding(feed[name])
                else:
                    feed[f"{_OURS}if/{name}"] = np.array(True)
                    for field, number in rounding._asdict().items():
                        feed[f"{_OURS}{field}/{name}"] = np.array(number, np.float32)
            decibels = max(worst_sqnr(exact, self._run(feed)), -10 * np.log10(_MOST_NOISE))
            total += 10 ** (-decibels / 10)
        return total / len(self._samples)


def _with_roundings(graph: OnnxGraph, tensors: Iterable[str], constants: Iterable[str]) -> bytes:
    """An initializer that is also an input can be fed, and need not be."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    model.ir_version = max(model.ir_version, 4)
    proto, declared = model.graph, {x.name for x in model.graph.input}
    del proto.value_info[:]

    def optional_input(name: str, default: Array) -> str:
        proto.initializer.append(numpy_helper.from_array(default, name))
        proto.input.append(helper.make_tensor_value_info(name, proto.initializer[-1].data_type, ()))
        return name

    def branch(*nodes: onnx.NodeProto) -> onnx.GraphProto:
        result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
        return helper.make_graph(nodes, "branch", [], [result])

    for name in dict.fromkeys(name for name in constants if name not in declared):
        shape = graph.initializers[name].dims
        proto.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    for name in dict.fromkeys(name for name in tensors if name in graph.producers):
        exact, *inner = (f"{_OURS}{place}/{name}" for place in range(7))
        outputs = proto.node[graph.producers[name].index].output
        outputs[list(outputs).index(name)] = exact
        step, least, most = (
            optional_input(f"{_OURS}{field}/{name}", np.array(1, np.float32))
            for field in Rounding._fields
        )
        rounding = branch(
            helper.make_node("Div", [exact, step], [inner[0]]),
            helper.make_node("Round", [inner[0]], [inner[1]]),
            helper.make_node("Max", [inner[1], least], [inner[2]]),
            helper.make_node("Min", [inner[2], most], [inner[3]]),
            helper.make_node("Mul", [inner[3], step], [inner[4]]),
        )
        same = branch(helper.make_node("Identity", [exact], [inner[5]]))
        flag = optional_input(f"{_OURS}if/{name}", np.array(False))
        proto.node.append(
            helper.make_node("If", [flag], [name], then_branch=rounding, else_branch=same)
        )
    return bytes(model.SerializeToString())
