import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import check, check_declined, normal, single

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(op, directions=1, inputs=3, hidden=4):
    rows = GATES[op] * hidden
    return normal(directions, rows, inputs, scale=0.4), normal(
        directions, rows, hidden, seed=1, scale=0.3
    )


@pytest.mark.parametrize("op", GATES)
@given(
    st.data(),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
)
def test_recurrent(backend, op, data, steps, batch, direction):
    def maybe(value):
        return value if data.draw(st.booleans()) else None

    directions = 1 + (direction == "bidirectional")
    lengths = np.int32([data.draw(st.integers(0, steps)) for _ in range(batch - 1)] + [steps])
    operands = [normal(steps, batch, 3), *weights(op, directions)]
    operands += [
        maybe(normal(directions, GATES[op] * 8, scale=0.3)),
        maybe(lengths),
        maybe(normal(directions, batch, 4)),
    ]
    attributes = {"direction": direction, "hidden_size": 4, "clip": maybe(0.7)}
    if op == "LSTM":
        operands += [maybe(normal(directions, batch, 4, seed=1)), maybe(normal(directions, 12))]
        attributes["input_forget"] = maybe(1)
    elif op == "GRU":
        attributes["linear_before_reset"] = maybe(1)
    fed = data.draw(st.sampled_from([1, 1, 9]))
    check(
        single(op, *operands, inputs=fed, outputs=2 + (op == "LSTM"), **attributes),
        backend_type=backend,
        atol=3e-3,
    )


def test_other_activations(backend):
    attributes = {"activation_alpha": [0.2, 0.1], "activation_beta": [0.5], "hidden_size": 4}
    model = single(
        "LSTM",
        normal(3, 2, 3),
        *weights("LSTM"),
        activations=["HardSigmoid", "LeakyRelu", "Softsign"],
        **attributes,
    )
    check(model, backend_type=backend)


def test_a_long_sequence_is_declined():
    check_declined(single("GRU", normal(513, 1, 3), *weights("GRU"), hidden_size=4), "time steps")


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize(("steps", "inputs"), [(5, 24), (3, 6000)])
def test_units_that_do_not_fill_their_tiles(op, steps, inputs):
    w, r = weights(op, 2, inputs, 40)
    operands = [normal(steps, 2, inputs), w / inputs**0.5, r / 3, normal(2, GATES[op] * 80) / 4]
    operands += [None, normal(2, 2, 40)]
    if op == "LSTM":
        operands += [normal(2, 2, 40, seed=1), normal(2, 120, scale=0.3)]
    attributes = {"direction": "bidirectional", "hidden_size": 40}
    check(single(op, *operands, outputs=2 + (op == "LSTM"), **attributes), atol=5e-3)


def test_the_longest_sequence():
    w, r = weights("RNN")
    check(single("RNN", normal(512, 1, 3), w, r, hidden_size=4), atol=5e-3)
