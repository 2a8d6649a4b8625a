"""Compiled files that take ranges of sizes, on Qualcomm's stock provider."""

import json

import numpy as np
import onnx
import pytest
from support import Model, assert_outputs, command, normal, reference
from support.checks import qualcomm_session

import qnn_ep

LAYERS = {"Conv", "Gemm", "MatMul", "Softmax"}


def compiled(m, folder, **keywords):
    result = qnn_ep.compile_model(m.save(folder / "m.onnx"), folder / "c.onnx", **keywords)
    model = onnx.load(folder / "c.onnx")
    assert not LAYERS & {node.op_type for node in model.graph.node}
    assert model.ir_version == m.proto().ir_version
    assert result.stock_sqnr_db > 40
    return result, qualcomm_session(folder / "c.onnx")


def encoder():
    """It has no mask input."""
    m = Model()
    x = m.input(normal(1, 5, 32), "x", ["batch", "tokens", 32])
    q, k, v = (m.MatMul(x, normal(32, 32, seed=n, scale=0.1)) for n in range(3))
    y = m.MatMul(m.Softmax(m.MatMul(q, m.Transpose(k, perm=[0, 2, 1]))), v)
    m.output(y, m.ReduceMean(y, [1]))
    return m


def test_every_size_is_right_and_one_beyond_is_named(tmp_path):
    m = encoder()
    result, session = compiled(
        m, tmp_path, dims={"batch": (1, 2), "tokens": "1..20"}, allow_cpu=False
    )
    assert (result.sizes, result.cpu_nodes) == ({"batch": "1..2", "tokens": "1..20"}, {})
    assert "seeded values say nothing" in result.notes[0]
    assert session.get_inputs()[0].shape == ["batch", "tokens", 32]
    for shape in ((1, 1), (2, 1), (1, 7), (2, 19), (2, 20)):
        feed = {"x": normal(*shape, 32)}
        assert_outputs(session, feed, reference(m, feed), atol=0.01)
    for shape, axis in (((3, 4), "0 of 'x' must be from 1 to 2"), ((1, 21), "tokens=1..20")):
        with pytest.raises(Exception, match=axis):
            session.run(None, {"x": normal(*shape, 32)})


def step(past, tokens):
    return {
        "x": normal(1, tokens, 16),
        "past": normal(1, past, 16, seed=1),
        "mask": -np.abs(normal(1, 1, past + tokens)),
    }


@pytest.mark.parametrize("samples", [[(0, 5)], [(0, 5), (5, 1), (6, 1)]])
def test_a_decoder_keeps_its_interface_and_its_mask_follows(tmp_path, samples):
    m, feed = Model(), step(2, 3)
    x, past = (
        m.input(feed["x"], "x", [1, "tokens", 16]),
        m.input(feed["past"], "past", [1, "rows", 16]),
    )
    keys = m.Concat(past, m.MatMul(x, normal(16, 16, scale=0.2)), axis=1)
    scores = m.Add(
        m.MatMul(x, m.Transpose(keys, perm=[0, 2, 1])),
        m.input(feed["mask"], "mask", [1, 1, "total"]),
    )
    m.output(m.MatMul(m.Softmax(scores), keys), keys)
    inputs, dims = [step(*each) for each in samples], {"tokens": range(1, 9), "rows": "0..24"}
    result, session = compiled(m, tmp_path, dims=dims, inputs=inputs)
    assert (result.sizes["total"], result.samples) == ("tokens + rows", len(samples))
    for feed in (step(0, 1), step(0, 8), step(1, 1), step(24, 1), step(24, 8)):
        assert_outputs(session, feed, reference(m, feed), atol=0.03)
    with pytest.raises(Exception, match="this file takes"):
        session.run(None, step(25, 1))


def test_layers_on_both_sides_of_a_node_that_cannot_be_padded_are_on_the_npu(tmp_path):
    m = Model()
    x = m.Conv(m.input(normal(1, 4, 20), "x", [1, 4, "time"]), normal(8, 4, 3), strides=[2])
    odd = m.Reshape(m.Hardmax(x, axis=2, name="odd"), m.Shape(x))
    m.Conv(m.Add(x, odd), normal(4, 8, 3, scale=0.2))
    with pytest.warns(qnn_ep.QnnWarning, match="1 node will run on the CPU: Hardmax"):
        result, session = compiled(m, tmp_path, dims={"time": "8..50"})
    assert "cannot be padded" in result.cpu_nodes["odd"]
    assert result.partitions == 2
    for time in (8, 9, 33, 50):
        feed = {"x": normal(1, 4, time)}
        assert_outputs(session, feed, reference(m, feed), atol=0.03)


def test_samples_in_a_folder_open_the_nameless_sizes_that_differ(tmp_path):
    m = Model()
    m.Conv(m.input(normal(1, 3, 8, 8), "image", [None, 3, "?", "?"]), normal(4, 3, 3, 3, scale=0.2))
    (tmp_path / "samples").mkdir()
    for number, shape in enumerate([(8, 30), (20, 9), (13, 13)]):
        np.savez(tmp_path / "samples" / f"{number}.npz", image=normal(1, 3, *shape))
    done = command("compile", m.save(tmp_path / "m.onnx"), "--inputs", tmp_path / "samples")
    assert "takes image:0=1, image:2=8..20, image:3=9..30" in done.stdout, done.stderr
    assert "right on given inputs (3 samples)\n  on Qualcomm's provider: " in done.stdout
    feed = {"image": normal(1, 3, 11, 27)}
    assert_outputs(qualcomm_session(tmp_path / "m_ctx.onnx"), feed, reference(m, feed), atol=0.02)


def test_the_manifest_lists_the_smallest_file_first(tmp_path):
    m = encoder()
    first = qnn_ep.compile_model(
        m.save(tmp_path / "m.onnx"),
        tmp_path / "app.onnx",
        shapes="tokens=9..16;tokens=1..8",
        inputs=m.feed,
    )
    small, large = json.loads(first.manifest.read_text())["files"]
    assert (small["file"], large["file"]) == ("app_tokens1to8.onnx", "app_tokens9to16.onnx")
    assert large["inputs"] == [
        {"name": "x", "type": "float32", "least": [1, 9, 32], "most": [1, 16, 32]}
    ]
    assert [each.checked_on for each in (first, *first.others)] == ["given inputs"] * 2
    assert (first.stock_sqnr_db, "cannot load shared weights" in first.notes[-1]) == (None, True)


def squares():
    m = Model()
    x = m.MatMul(m.input(normal(4, 32), "x"), normal(32, 32), name="first")
    m.Tanh(m.MatMul(m.Mul(x, m.Abs(x), name="square"), normal(32, 8, scale=1e-5)))
    return m


def test_a_later_sample_is_repaired_too(tmp_path):
    m, loud = squares(), {"x": normal(4, 32, scale=90)}
    with pytest.warns(qnn_ep.QnnWarning, match="overflowed"):
        qnn_ep.compile_model(
            m.save(tmp_path / "m.onnx"), tmp_path / "c.onnx", inputs=[m.feed, loud]
        )
    assert_outputs(qualcomm_session(tmp_path / "c.onnx"), loud, reference(m, loud), atol=0.03)


def test_an_overflow_in_the_app_fails_the_run_and_names_the_node(tmp_path):
    m, usual = squares(), {"x": normal(4, 32, scale=8)}
    result, session = compiled(m, tmp_path, inputs=usual)
    assert result.guarded == ("square",)
    assert_outputs(session, usual, reference(m, usual), atol=0.01)
    with pytest.raises(Exception, match="node 'square' has left the NPU's range"):
        session.run(None, {"x": usual["x"] * 10})


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"batch": 1, "tokens": "9..3"}, "goes down"),
        ({"batch": 1, "tokens": "1-9"}, "such as 1..128"),
        ({"tokens": "1..9"}, "add --dim batch=SIZE"),
    ],
)
def test_bad_sizes(tmp_path, dims, message):
    with pytest.raises(qnn_ep.InputError, match=message):
        qnn_ep.compile_model(encoder().save(tmp_path / "m.onnx"), tmp_path / "c.onnx", dims=dims)
