from support import check, normal, single
from support.faults import Fault, each_fault

FAULTS = [
    Fault(
        "rms_norm_of_heads", single("RMSNormalization", normal(1, 9, 2, 32), normal(32), opset=23)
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
