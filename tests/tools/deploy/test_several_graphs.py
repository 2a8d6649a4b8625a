"""`compile` with several shapes."""

import json

import onnx
import pytest
from onnx import helper
from support import Model, assert_outputs, command, normal, reference
from support.checks import qualcomm_session

import qnn_ep

pytestmark = pytest.mark.slow

NO_CPU = {"session.disable_cpu_ep_fallback": 1}


def layer(path):
    m = Model()
    x = m.input(normal(1, 512), "x", ["rows", 512])
    m.MatMul(x, normal(512, 512, scale=0.05))
    m.save(path)
    return m


def compiled(*arguments):
    done = command("compile", *map(str, arguments), "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["compiled"]


def test_each_shape_gets_a_model_that_qualcomm_runs(tmp_path):
    m = layer(tmp_path / "m.onnx")
    results = compiled(tmp_path / "m.onnx", "--shapes", "rows=2; rows=5; rows=2", "--no-share")
    assert [each["checked_on"] for each in results] == ["seeded inputs"] * 2
    for rows in (2, 5):
        session = qualcomm_session(tmp_path / f"m_ctx_rows{rows}.onnx", NO_CPU)
        feed = {"x": normal(rows, 512)}
        assert_outputs(session, feed, reference(m, feed))


def test_shapes_store_their_weights_once(tmp_path):
    layer(tmp_path / "m.onnx")
    results = compiled(tmp_path / "m.onnx", "--shapes", "rows=8;rows=16;rows=32")
    (binary,) = tmp_path.glob("*.bin")
    assert {each["files"][1] for each in results} == {str(binary)}
    assert binary.stat().st_size < 1.5 * 2 * 512 * 512
    nodes = [onnx.load(each["files"][0]).graph.node[0] for each in results]
    graphs = {helper.get_node_attr_value(node, "partition_name").decode() for node in nodes}
    assert (len(graphs), graphs) == (3, {node.name for node in nodes})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [("rows=2;row=3", "did you mean 'rows'"), ("x=2x512", "a size for each"), ("rows", "expected")],
)
def test_one_bad_shape_writes_nothing(tmp_path, shapes, message):
    layer(tmp_path / "m.onnx")
    done = command("compile", str(tmp_path / "m.onnx"), "--shapes", shapes)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


def test_at_most_64_graphs_share_weights(tmp_path):
    layer(tmp_path / "m.onnx")
    with pytest.raises(qnn_ep.InputError, match="at most 64 graphs"):
        qnn_ep.compile_model(
            tmp_path / "m.onnx", tmp_path / "out.onnx", shapes=[{"rows": n} for n in range(1, 66)]
        )
