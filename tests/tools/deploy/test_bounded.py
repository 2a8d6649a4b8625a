"""`compile` with a bound for a size that depends on data."""

import warnings

import numpy as np
import onnx
import pytest
from support import Model, assert_outputs, command, normal, open_session, reference
from support.checks import qualcomm_session

import qnn_ep

BOUND = 40


def voice(path, middle=lambda m, x: x):
    """It spreads one vector over as many frames as the durations add up to."""
    m = Model()
    total = m.ReduceSum(m.input(np.float32([4, 5, 8]), "durations"), keepdims=0)
    frames = m.Reshape(m.Range(np.float32(0), total, np.float32(1), name="frames"), [1, 1, -1])
    x = m.Sin(m.Mul(m.input(normal(1, 16, 1), "pitch"), frames))
    x = m.Conv(middle(m, x), normal(32, 16, 5, scale=0.1), normal(32), pads=[2, 2], name="first")
    x = m.Sub(x, m.ReduceMean(x, [2]))
    m.ConvTranspose(x, normal(32, 2, 8, scale=0.1), strides=[4], pads=[2, 2], name="second")
    m.save(path)
    return m


def feed_for(m, frames):
    return m.feed | {"durations": np.float32([frames, 0, 0])}


@pytest.mark.parametrize("peer", [False, True], ids=["ours", "qualcomm's"])
def test_every_length_is_right_and_a_longer_one_fails(tmp_path, peer):
    m, out = voice(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    compiled = qnn_ep.compile_model(tmp_path / "m.onnx", out, bound=BOUND, inputs=m.feed)
    assert compiled.checked_on == "given inputs"
    assert not [name for name in compiled.cpu_nodes if name.startswith(("first", "second"))]
    session = qualcomm_session(out) if peer else open_session(out, allow_cpu=True)
    for frames in (1, 2, 3, 17, BOUND - 1, BOUND):
        assert_outputs(session, feed_for(m, frames), reference(m, feed_for(m, frames)), atol=0.03)
    with pytest.raises(Exception, match=f"at most {BOUND} from 'frames'"):
        session.run(None, feed_for(m, BOUND + 1))


def test_a_frame_with_one_detection_or_none(tmp_path):
    m = Model()
    x, scores = m.input(normal(16, 8), "x"), m.input(np.linspace(-1, 1, 16, dtype="f4"), "scores")
    found = m.Reshape(m.NonZero(m.Greater(scores, 0.0)), [-1])
    m.MatMul(m.Relu(m.MatMul(m.Gather(x, found), normal(8, 32))), normal(32, 4, scale=0.2))
    out = tmp_path / "out.onnx"
    with warnings.catch_warnings(action="ignore"):  # NonZero stays on the CPU.
        qnn_ep.compile_model(m.save(tmp_path / "m.onnx"), out, bound=16, inputs=m.feed)
    assert "MatMul" not in {node.op_type for node in onnx.load(out).graph.node}
    session = qualcomm_session(out)
    for count in (0, 1, 16):
        feed = m.feed | {"scores": (np.arange(16) < count).astype("f4")}
        assert_outputs(session, feed, reference(m, feed), atol=0.03)


def test_a_node_that_cannot_be_padded_stays_on_the_cpu(tmp_path):
    m = voice(tmp_path / "m.onnx", lambda m, x: m.Hardmax(x, axis=2, name="hardmax"))
    out = tmp_path / "out.onnx"
    with pytest.warns(qnn_ep.QnnWarning, match="needs fixed shapes"):
        compiled = qnn_ep.compile_model(tmp_path / "m.onnx", out, bound=BOUND, inputs=m.feed)
    assert "hardmax" in compiled.cpu_nodes
    assert not [name for name in compiled.cpu_nodes if name.startswith(("first", "second"))]
    assert_outputs(open_session(out, allow_cpu=True), m.feed, reference(m), atol=0.03)


@pytest.mark.parametrize(("bound", "message"), [(5000, "from 3 to 4096"), (40, "of no use")])
def test_a_bound_that_cannot_hold(tmp_path, bound, message):
    m = Model()
    m.MatMul(m.input(normal(4, 32)), normal(32, 32))
    done = command("compile", str(m.save(tmp_path / "m.onnx")), "--bound", str(bound))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.filterwarnings("ignore:a compiled model needs fixed shapes:qnn_ep.QnnWarning")
def test_a_list_of_cpu_nodes_holds_with_a_bound(tmp_path):
    m, out = voice(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    compiled = qnn_ep.compile_model(
        tmp_path / "m.onnx", out, bound=BOUND, inputs=m.feed, cpu_nodes=["Sin", "Conv"]
    )
    assert {"Sin", "Conv"} <= {node.op_type for node in onnx.load(compiled.files[0]).graph.node}
