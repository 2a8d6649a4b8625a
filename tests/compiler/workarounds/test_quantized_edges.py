import numpy as np
import pytest
from support import Model, assert_outputs, open_session, reference
from support.faults import Fault, case, each_fault

FAULTS = [
    Fault("conversions_at_the_edge", case("matmul_uint16", "uint8"), steps=1),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_the_cpu_backend_dequantizes_in_every_run(dtype, cpu_backend):
    m, limits = Model(), np.iinfo(dtype)
    x = m.input(np.array([limits.min, 0, 7, limits.max], dtype))
    m.DequantizeLinear(x, 0.037, np.dtype(dtype).type(limits.max // 3))

    def run_twice(**options):
        session = open_session(m, backend_type="cpu", **options)
        for feed in (m.feed, {x: m.feed[x][::-1].copy()}):
            assert_outputs(session, feed, reference(m, feed), rtol=1e-6, atol=0)

    with pytest.raises(AssertionError, match="Not equal"):
        run_twice(disable_quirks="dequantize_every_run")
    run_twice()
