import pytest
from support import check, normal, single
from support.faults import Fault, conv, each_fault

FAULTS = [
    Fault(
        "transposed_conv_output_padding",
        conv(
            (1, 8, 4, 9),
            (8, 1, 4, 5),
            "ConvTranspose",
            group=8,
            strides=[2, 4],
            output_padding=[1, 3],
        ),
    ),
    Fault(
        "transposed_conv3d",
        conv((1, 3, 4, 3, 3), (3, 5, 5, 1, 4), "ConvTranspose", pads=[1, 0, 1, 1, 0, 1]),
    ),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


def test_grouped_transposed_conv(cpu_backend):
    """Without the workaround, the process dies."""
    check(conv((1, 8, 5, 3), (8, 4, 2, 5), "ConvTranspose", group=2), backend_type="cpu")


@pytest.mark.parametrize(("channels", "size", "taps"), [(1, 1, 1), (4, 5, 3)])
def test_run_time_bias(cpu_backend, channels, size, taps):
    """Without the workaround, the bias is whatever lies in memory."""
    operands = normal(1, channels, size), normal(channels, channels, taps), normal(channels)
    check(single("ConvTranspose", *operands, inputs=3), backend_type="cpu")
