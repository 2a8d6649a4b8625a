"""ONNX's own operator tests, from the installed `onnx`, and the judging of a result."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

_RANDOM_WORDS = ("bernoulli", "random", "training_dropout")
# Room for half precision: a share of each element, plus a share of the largest.
_RELATIVE, _OF_LARGEST, _LEAST_LARGEST = 1e-2, 2e-3, 0.05


@dataclass(frozen=True)
class Case:
    name: str
    model: bytes
    feed: dict[str, np.ndarray]
    expected: list[np.ndarray]


def difference(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str | None:
    """What is wrong with the outputs, if anything. Only floats have a tolerance."""
    for got, want in zip(actual, expected, strict=True):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
        if want.dtype.kind == "f":
            room = _OF_LARGEST * float(np.abs(want).max(initial=_LEAST_LARGEST))
            agrees = np.isclose(got.astype("f8"), want.astype("f8"), _RELATIVE, room)
        else:
            agrees = got == want
        if not agrees.all():
            return f"{(~agrees).sum()} differ, first {got[~agrees][0]} for {want[~agrees][0]}"
    return None


def all_cases() -> Iterator[Case]:
    """A test with several inputs comes again as NAME.const, with all but the first constant."""
    with warnings.catch_warnings(action="ignore"):
        tests = sorted(load_model_tests(kind="node"), key=lambda test: test.name)
    for test in tests:
        name = test.name.removeprefix("test_")
        inputs, expected = map(_numeric_arrays, test.data_sets[0])
        if not inputs or not expected or any(word in name for word in _RANDOM_WORDS):
            continue
        if not all(np.isfinite(array).all() for array in expected):
            continue
        feed = dict(zip((info.name for info in test.model.graph.input), inputs, strict=True))
        yield Case(name, test.model.SerializeToString(), feed, expected)
        if len(feed) > 1:
            first, *others = feed
            model = _with_constants(test.model, {other: feed[other] for other in others})
            yield Case(f"{name}.const", model, {first: feed[first]}, expected)


def is_fair(case: Case) -> bool:
    """Whether the CPU provider passes the case, also with its float inputs rounded to half."""
    with np.errstate(over="ignore"):
        rounded = {
            name: np.asarray(x.astype("f2").astype(x.dtype)) if x.dtype.kind == "f" else x
            for name, x in case.feed.items()
        }
    settings = ort.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    try:
        session = ort.InferenceSession(case.model, settings, ["CPUExecutionProvider"])
        results = [session.run(None, feed) for feed in (case.feed, rounded)]
    except Exception:  # ONNX Runtime's exceptions have no base of their own.
        return False
    return not any(difference(actual, case.expected) for actual in results)


def _numeric_arrays(values: Sequence[object]) -> list[np.ndarray]:
    """Empty unless every value is a tensor of one of numpy's own numeric types."""
    arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]
    if not all(isinstance(x, np.ndarray | np.generic) for x in arrays):
        return []
    arrays = [np.asarray(x) for x in arrays]
    return arrays if all(x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1 for x in arrays) else []


def _with_constants(model: onnx.ModelProto, constants: dict[str, np.ndarray]) -> bytes:
    frozen = onnx.ModelProto()
    frozen.CopyFrom(model)
    frozen.ir_version = max(frozen.ir_version, 4)  # Before that, a constant had to be an input.
    frozen.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    del frozen.graph.input[1:]
    return frozen.SerializeToString()
