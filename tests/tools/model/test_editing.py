"""Models that `onnx_ir` does not take as they are, and what edits do to external data."""

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper, numpy_helper
from support import Model, normal, python, single

from qnn_ep import InputError
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.measure.sensitivity import Disturbed, Rounding
from qnn_ep.tools.model.editing import exposing
from qnn_ep.tools.model.graph import OnnxGraph

X = {"x": np.float32([[1, 2], [3, 4]])}


def parsed(body):
    header = '<ir_version: 8, opset_import: ["": 17]> g (float[2, 2] x) => (float[2, 2] y)'
    return onnx.parser.parse_model(f"{header} {{ {body} }}")


def test_sparse_weights_and_nodes_out_of_order():
    model = parsed("y = Add(a, c)  a = Add(x, w)")
    ten, hundred = (numpy_helper.from_array(np.float32([x]), "w") for x in (10, 100))
    flat, by_axis = (numpy_helper.from_array(np.array(x)) for x in ([1], [[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(ten, flat, [2, 2]))
    value = helper.make_sparse_tensor(hundred, by_axis, [2, 2])
    model.graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=value))
    results = Cpu(exposing(OnnxGraph.load(model.SerializeToString()), ["a"])).infer(X)
    assert results["a"].tolist() == [[1, 12], [3, 4]]
    assert results["y"].tolist() == [[1, 12], [103, 4]]


@pytest.mark.parametrize("body", ["y = Add(x, missing)", "a = Neg(y)  y = Neg(a)"])
def test_a_broken_graph_is_bad_input(body):
    with pytest.raises(InputError, match="not a valid ONNX model"):
        OnnxGraph.load(parsed(body).SerializeToString())


def test_one_session_rounds_or_replaces_a_tensor_in_each_run():
    graph = OnnxGraph.load(parsed("a = Neg(x)  b = Neg(a)  y = Add(b, b)").SerializeToString())
    cpu = Disturbed(graph, ["a", "y"], {"b": np.dtype("f4")})
    assert cpu.infer(X, {"a": Rounding(3, -9, 9)})["y"].tolist() == [[0, 6], [6, 6]]
    assert cpu.infer(X, {"y": Rounding(1, 0, 5)})["y"].tolist() == [[2, 4], [5, 5]]
    assert cpu.infer(X, {"b": np.ones((2, 2), "f4")})["y"].tolist() == [[2, 2], [2, 2]]
    assert cpu.infer(X)["y"].tolist() == [[2, 4], [6, 8]]


def test_external_data_stays_on_the_disk_and_its_files_are_closed(tmp_path):
    m = Model()
    m.MatMul(m.input(normal(1, 256)), weights := normal(256, 256))
    onnx.save(m.proto(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    graph = OnnxGraph.load(tmp_path / "m.onnx")
    np.testing.assert_array_equal(graph.constant(*graph.initializers), weights)
    assert not [file for file in psutil.Process().open_files() if file.path.endswith("m.data")]
    assert len(exposing(graph, ()).content) < 1000


def test_a_session_does_not_import_onnx_ir(tmp_path):
    code = """
        import sys, numpy, qnn_ep
        qnn_ep.session("m.onnx").run(None, {"x0": numpy.ones(4, "f4")})
        assert "onnx_ir" not in sys.modules
    """
    single("Relu", normal(4)).save(tmp_path / "m.onnx")
    python(code, cwd=tmp_path)
