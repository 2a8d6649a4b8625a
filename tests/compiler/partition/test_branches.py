"""Nodes in and after the branches of an If."""

import numpy as np
import pytest
from onnx import numpy_helper, parser
from support import normal
from support.checks import assert_outputs, open_session, qnn_ops

from qnn_ep.api import provider_of
from qnn_ep.ir.source.cpu import cpu_session

# As PyTorch exports squeeze(-1). The rank of `h` is then unknown.
SQUEEZE = """
    c = Conv(x, k)  s = Shape(c)  last = Gather(s, end)  is_one = Equal(last, one)
    h = If(is_one) <then_branch = squeezed() => (p) { p = Squeeze(c, end) },
                    else_branch = kept() => (q) { q = Identity(c) }>
"""
# The layer is two Ifs deep, and reads `h` and `state` from outside both.
NESTED = """
    sizes = Shape(state)  batch = Gather(sizes, one)  has_state = Cast<to = 9>(batch)
    o = If(has_state) <else_branch = fresh() => (f) { f = Tanh(h) }, then_branch = going() => (g) {
        hs = Shape(h)  rank = Size(hs)  is_flat = Equal(rank, two)
        g = If(is_flat) <else_branch = deep() => (d) { d = Relu(h) }, then_branch = flat() => (l) {
            old = Gather(state, zero)  both = Add(h, old)  l = MatMul(both, w) }> }>
"""


def model(inputs, body, taps=4):
    """`body` makes `o`. It is the branch of an If on data, which is taken."""
    text = f"""<ir_version: 8, opset_import: ["": 15]> main({inputs}, bool go) => (y) {{
        y = If(go) <else_branch = idle() => (z) {{ z = Neg(x) }},
                    then_branch = busy() => (o) {{ {body} }}> }}"""
    proto = parser.parse_model(text)
    weights = {"k": normal(128, 8, taps, scale=0.1), "w": normal(128, 96, scale=0.1)}
    weights |= {
        "end": np.int64([-1]),
        "one": np.int64([1]),
        "two": np.int64(2),
        "zero": np.int64(0),
    }
    proto.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return proto.SerializeToString()


def run(session, source, **feed):
    feed["go"] = np.array(True)
    assert_outputs(session, feed, cpu_session(source).run(None, feed))
    return provider_of(session).state()


@pytest.mark.parametrize("shapes", [{"n": 1, "t": 4}, {"x": [1, 8, 4]}], ids=["sizes", "inputs"])
def test_named_shapes_reach_into_a_branch(shapes):
    source = model("float[n, 8, t] x", SQUEEZE + "o = MatMul(h, w)")
    session = open_session(source, allow_cpu=True, precompile_shapes=shapes)
    assert provider_of(session).state().compilations == 2
    state = run(session, source, x=normal(1, 8, 4))
    assert not {"Conv:c", "MatMul:o"} & state.cpu_nodes.keys()
    assert state.compilations == 2


@pytest.mark.parametrize(
    ("taps", "options"),
    [(32, {}), (5, {"precompile_shapes": {"x": [1, 8, 5], "state": [2, 1, 128]}})],
    ids=["guessed", "named"],
)
def test_ifs_on_shapes_are_compiled_with_the_nodes_around_them(taps, options):
    source = model("float[?, 8, ?] x, float[2, ?, 128] state", SQUEEZE + NESTED, taps)
    session = open_session(source, allow_cpu=True, **options)
    state = run(session, source, x=normal(1, 8, taps), state=normal(2, 1, 128))
    assert state.cpu_nodes.keys() == {"If:y", "Neg:z"}
    assert {"FullyConnected", "MatMul"} & set(qnn_ops(session))
    # Another shape takes other branches.
    state = run(session, source, x=normal(2, 8, taps + 3), state=normal(2, 2, 128))
    assert state.cpu_nodes.keys() == {"If:y", "Neg:z"}
    assert [partition.variants for partition in state.partitions] == [2]


def test_what_follows_a_branch_on_the_npu_is_claimed():
    body = """
        h = If(go) <else_branch = other() => (q) { q = Identity(x) }, then_branch = layer() => (p) {
            c = Conv(x, k)  p = ReduceMax<axes = [2], keepdims = 0>(c) }>
        o = MatMul(h, w)
    """
    source = model("float[n, 8, t] x", body)
    state = run(open_session(source, allow_cpu=True), source, x=normal(3, 8, 9))
    assert not {"Conv:c", "MatMul:o"} & state.cpu_nodes.keys()


def test_a_size_of_1_is_guessed_for_an_if():
    source = model("float[n, 8, t] x", SQUEEZE + "o = MatMul(h, w)", taps=1)
    state = run(open_session(source, allow_cpu=True), source, x=normal(3, 8, 1))
    assert not {"Conv:c", "MatMul:o"} & state.cpu_nodes.keys()


def test_a_guess_that_is_too_short_for_a_window_is_passed_over():
    source = model("float[n, 8, t] x", "c = Conv(x, k)  o = Relu(c)", taps=40)
    state = run(open_session(source, allow_cpu=True), source, x=normal(1, 8, 50))
    assert not {"Conv:c", "Relu:o"} & state.cpu_nodes.keys()
