import numpy as np
from support import Model, normal, single
from support.faults import LARGE, Fault, each_fault, integers

import qnn_ep


def indices(size, *shape):
    return np.random.default_rng(0).integers(0, size, shape)


def filled_integers():
    m = Model()
    m.Pad(m.Slice(m.input(integers(8, 32)), [2], [4], [1]), [0, 1, 0, 2])
    return m


def reversed_bytes():
    m, zero = Model(), np.uint8(128)
    x = m.qdq(m.input(np.round(normal(2, 289) * 8)), 1.0, zero)
    m.qdq(m.Gather(x, np.arange(288)[::-1], axis=1), 1.0, zero)
    return m


def frames():
    """A signal that is cut into overlapping windows."""
    starts = 160 * np.arange(98)[:, None]
    return single("Gather", normal(2, 16_000), starts + np.arange(400), axis=1)


def looked_up(*shape):
    m = Model()
    m.Gather(normal(256), m.input(indices(256, *shape)))
    return m


FAULTS = [
    Fault("gather_by_matrix", frames(), is_unsafe=True),
    Fault("gather_by_matrix", looked_up(1, 3, 224, 224), is_unsafe=True),
    Fault("gather_by_matrix", looked_up(1, 96, 96, 3), is_unsafe=True),
    Fault("arg_extreme", single("ArgMax", 2**30 + indices(5, 4, 8).astype("i4"), axis=1)),
    Fault("arg_extreme", single("ArgMax", np.minimum(normal(2, 70000), 3), axis=1)),
    Fault("arg_extreme", single("ArgMin", np.round(np.abs(normal(300, 2))), axis=1)),
    Fault("gather_of_short_rows", single("Gather", integers(18, 2), indices(18, 300), inputs=2)),
    Fault("gather_of_short_rows", single("Gather", integers(3, 18, 8), indices(18, 300), axis=1)),
    Fault("integer_filling", filled_integers()),
    Fault("integer_scatter", single("ScatterND", LARGE, [[2], [2]], LARGE[:2], reduction="add")),
    Fault("integer_sum", single("ReduceSum", integers(32, 8, bits=28), [1])),
    Fault("long_byte_gather", reversed_bytes()),
    Fault(
        "long_gather_elements",
        single("GatherElements", normal(2, 70000), indices(70000, 2, 90), inputs=2, axis=1),
    ),
    Fault("long_running_sum", single("CumSum", np.abs(normal(5000)), 0)),
    Fault("long_running_sum", single("CumSum", integers(8, 64, bits=26), 1)),
    Fault("stepped_integers", single("Slice", integers(8, 4, 2), [0], [4], [0], [2])),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


def test_gather_on_width(user_builder, tmp_path):
    """It shows where the indices are an input of the graph, as no built-in builder leaves them."""

    @user_builder("Gather")
    def bare_gather(b, x, picks, *, axis):
        return b.emit(qnn_ep.Op.Gather, x, picks, shape=(3, 6, 7), axis=axis)

    model = single("Gather", normal(3, 5, 7), indices(5, 6).astype("i4"), inputs=2, axis=1)
    Fault("gather_on_width", model).assert_needed(tmp_path)
