import numpy as np
import pytest
from support import Model, check, normal, single
from support.faults import Fault, each_fault


def vocabulary():
    logits = normal(2, 128_256)
    logits[:, [5, 65_536, 70_000, 128_255]] = [[9, 10, 11, 12], [12, 11, 10, 9]]
    logits[:, 100:60_000:1000] = 8  # The fifth place is a tie.
    return logits


FAULTS = [
    Fault("long_top_k", single("TopK", vocabulary(), [5], outputs=2)),
    Fault("aligned_top_k", single("TopK", normal(3, 2048), [65], outputs=2), is_unsafe=True),
    Fault("top_k_order", single("TopK", np.round(normal(8, 40)), [9], outputs=2)),
    Fault(
        "top_k_order",
        single("TopK", np.random.default_rng(0).integers(0, 3, (8, 40)), [9], outputs=2),
        "cpu",
    ),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("rows", "size", "k"), [(3, 189, 10), (1, 8400, 300), (4, 8192, 100), (2, 32_768, 50)]
)
def test_ties_come_in_order_at_real_sizes(rows, size, k, largest):
    check(single("TopK", np.round(normal(rows, size) * 4), [k], outputs=2, largest=largest))


@pytest.mark.parametrize("zero", [np.uint8(128), np.uint16(32768)])
@pytest.mark.parametrize("soc", [60, 62])
@pytest.mark.parametrize(("size", "k"), [(300, 20), (2048, 130)])
def test_quantized_ties(zero, soc, size, k):
    m = Model()
    x = m.DequantizeLinear(
        m.input((np.round(normal(4, size) * 3) + zero).astype(zero.dtype)), 0.5, zero
    )
    values, positions = m.TopK(x, [k], outputs=2)
    check(m.output(m.QuantizeLinear(values, 0.5, zero), positions), soc_model=soc)
