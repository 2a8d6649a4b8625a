import numpy as np
import pytest
from support import check, normal, single
from support.faults import Fault, each_fault
from support.optimizations import U16, Net

import qnn_ep
from qnn_ep.backend.worker import stop_idle_workers

CHECKED = {"verify": "first", "worker_process": True}

FAULTS = [
    *(
        Fault("rms_norm_of_heads", single("RMSNormalization", x, normal(x.shape[-1]), opset=23))
        for x in (normal(1, 9, 2, 32), normal(9, 16, 64), normal(1, 12, 8, 128))
    ),
    Fault("log_softmax_underflow", single("LogSoftmax", normal(4, 18, scale=100))),
    Fault("log_softmax_of_one", single("LogSoftmax", normal(4, 1, scale=8))),
    Fault(
        "rms_norm_epsilon",
        single("RMSNormalization", normal(2, 8, scale=1e-3), normal(8), opset=23),
        "cpu",
    ),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


def test_run_time_norm_parameters(cpu_backend):
    """Without the workaround, the process dies."""
    operands = normal(1, 1, 256), normal(1), normal(1, seed=1)
    check(single("InstanceNormalization", *operands, inputs=3), backend_type="cpu")
    operands = normal(2, 3, 5), normal(3, 5), normal(3, 5, seed=1)
    model = single("LayerNormalization", *operands, inputs=3, axis=1, epsilon=0.1, outputs=3)
    check(model, backend_type="cpu")


def pool_and_group_norm(side, groups=1):
    m = Net(U16)
    x = m.held(m.AveragePool(m.fed(1, 64, side, side), kernel_shape=[3, 3], pads=[1] * 4))
    grouped = m.held(m.Reshape(x, [1, groups, -1]))
    normed = m.held(m.InstanceNormalization(grouped, np.ones(groups, "f4"), np.zeros(groups, "f4")))
    y = m.held(m.Add(x, m.held(m.Reshape(normed, [1, 64, side, side]))), -12.0, 13.0)
    m.conv(y, 32, 64, 3, 3, per_channel=True, strides=[2, 2], pads=[1] * 4)
    return m


def test_the_check_sees_a_read_of_stale_memory_in_a_new_worker():
    stop_idle_workers()
    with pytest.warns(qnn_ep.QnnWarning, match="failed its check"):
        check(pool_and_group_norm(4), disable_quirks="group_norm_with_depthwise", **CHECKED)


@pytest.mark.parametrize(("side", "groups"), [(3, 1), (4, 1), (8, 1), (4, 8)])
@pytest.mark.filterwarnings("error")
def test_group_norm_with_depthwise(side, groups):
    check(pool_and_group_norm(side, groups), **CHECKED)
