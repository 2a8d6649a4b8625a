"""The cases that show a fault of a backend, and operands that several of them use."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from qnn_ep import BackendError
from qnn_ep.backend.install import install_cpu_backend
from support.checks import check, open_session
from support.draw import values
from support.model import Model, normal, single
from support.process import python
from support.qdq import Quantized, check_steps, steps_off
from support.qdq_cases import CASES


class Fault(NamedTuple):
    """A model that is wrong without the workaround, and right with it."""

    workaround: str
    model: Model
    backend: str = "htp"
    steps: int | None = None  # How far a quantized result may be off.
    is_unsafe: bool = False  # The fault may write out of bounds, so it is shown in a child.

    def assert_right(self, **options):
        if self.steps is None:
            check(self.model, backend_type=self.backend, **options)
        else:
            check_steps(self.model, self.steps, **options)

    def assert_needed(self, tmp_path):
        if self.backend == "cpu":
            install_cpu_backend()
        # The fault comes first: right values that are left in the backend's memory could hide it.
        if self.is_unsafe:
            self._assert_wrong_in_a_child(tmp_path / "fault.pickle")
        elif self.steps is None:
            with pytest.raises((AssertionError, BackendError, Fail)):
                self.assert_right(disable_quirks=self.workaround)
        else:
            try:
                off = steps_off(
                    self.model, open_session(self.model, disable_quirks=self.workaround)
                )
            except BackendError:
                off = np.inf
            assert off > 4 * self.steps
        self.assert_right()

    def _assert_wrong_in_a_child(self, path):
        path.write_bytes(pickle.dumps(self))
        code = """
            import pickle, sys
            from support.checks import UNCHECKED
            fault = pickle.load(open(sys.argv[1], "rb"))
            print("loaded", flush=True)
            fault.assert_right(disable_quirks=fault.workaround, **UNCHECKED)
        """
        with pytest.raises(AssertionError, match=r"(?s)exit -|loaded.*(Assertion|Backend)Error"):
            python(code, path)


def each_fault(faults):
    """Parametrizes a test's `fault`."""
    return pytest.mark.parametrize("fault", faults, ids=[fault.workaround for fault in faults])


def fault_of(faults, workaround, dtype="f4"):
    """Adds to `faults`. The function gets a model, and makers of its inputs and of constants."""

    def register(build):
        m = Model()

        def constant(*shape):
            return normal(*shape, seed=len(m.feed)).astype(dtype)

        build(m, lambda *shape: m.input(constant(*shape)), constant)
        faults.append(Fault(workaround, m, is_unsafe=True))

    return register


def integers(*shape, bits=31):
    return values(np.random.default_rng(0), shape, "i4", bits)


def floats(*numbers):
    return np.array(numbers, "f4")


LARGE = integers(4, 64, bits=29)


def conv(x, w, op="Conv", **attributes):
    filters = w[0] if op == "Conv" else w[1] * attributes.get("group", 1)
    return single(op, normal(*x), normal(*w, scale=0.1), normal(filters), **attributes)


def case(name, dtype, sizes=(4, 5, 6), **options):
    m = Quantized(dtype, **options)
    return m.finish(CASES[name](m, *sizes))
