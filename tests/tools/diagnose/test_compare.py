import json
import math
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import Model, command, normal, open_session

import qnn_ep
from qnn_ep.compiler.partition import grouping
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.sqnr import sqnr

pytestmark = pytest.mark.slow


def names(layers):
    return [layer.name for layer in layers]


def error_of(model, feed, **options):
    actual = open_session(model, allow_cpu=True, optimize=True, verify="off", **options).run(
        None, feed
    )
    return sqnr(cpu_session(model).run(None, feed)[0], actual[0])


def test_a_sound_model_has_no_culprit_and_layers_in_its_own_names(mlp, backend, tmp_path):
    m = mlp(2)
    result = qnn_ep.compare(m.bytes(), m.feed, out=tmp_path / "out", backend_type=backend)
    assert result.sqnr_db == error_of(m.bytes(), m.feed, backend_type=backend) > 50
    assert result.culprits == result.suspects == result.files == ()
    assert not (tmp_path / "out").exists()
    assert [layer.nodes for layer in result.layers] == [
        ("/block.0/MatMul", "/block.0/Add"),
        ("/block.0/Relu",),
        ("/block.1/MatMul", "/block.1/Add"),
        ("/block.1/Relu",),
    ]
    for layer in result.layers:
        assert min(layer.own_db, layer.effect_db, layer.accumulated_db) > 50


def test_a_wrong_builder_is_named_confirmed_and_written_out(mlp, break_relu, tmp_path):
    break_relu("/block.1/Relu")
    m = mlp()
    result = qnn_ep.compare(m.bytes(), m.feed, out=tmp_path)
    assert names(result.culprits) == ["/block.1/Relu"]
    assert result.culprits[0].effect_db == pytest.approx(result.sqnr_db, abs=0.1)
    # The layers after it inherit its error, and have none of their own.
    assert all(layer.accumulated_db < 15 and layer.own_db > 50 for layer in result.layers[4:])
    fixed = error_of(m.bytes(), m.feed, cpu_nodes=result.cpu_nodes)
    assert fixed == pytest.approx(result.sqnr_without_culprits_db, abs=1)
    assert fixed > 50

    small, feed = tmp_path / "culprit.onnx", dict(np.load(tmp_path / "culprit.npz"))
    onnx.checker.check_model(small)
    assert names(onnx.load(small).graph.node) == ["/block.1/Relu"]
    assert error_of(small, feed) == result.culprits[0].own_db < 10


def test_two_faults_do_not_hide_each_other(mlp, break_relu):
    break_relu("/block.0/Relu", "/block.2/Relu")
    result = qnn_ep.compare(mlp().bytes())
    assert sorted(names(result.culprits)) == ["/block.0/Relu", "/block.2/Relu"]


def test_a_fault_that_misses_the_outputs_is_not_blamed(break_relu):
    break_relu("harmless", "harmful")
    m = Model()
    x = m.MatMul(m.input(normal(4, 16)), normal(16, 16))
    m.Add(m.Mul(m.Relu(x, name="harmless"), 1e-4), m.Relu(m.Neg(x), name="harmful"))
    result = qnn_ep.compare(m.bytes(), m.feed)
    assert names(result.culprits) == ["harmful"]
    harmless = next(layer for layer in result.layers if layer.name == "harmless")
    assert harmless.own_db < 10 < 60 < harmless.effect_db


def test_confirming_leaves_the_cpus_nodes_on_the_cpu(break_relu):
    break_relu("wrong", "stranded")
    m = Model()
    x = m.Relu(m.MatMul(m.input(normal(4, 16)), normal(16, 16)), name="wrong")
    m.Neg(m.Relu(m.Sin(x), name="stranded"))
    result = qnn_ep.compare(m.bytes(), m.feed, cpu_nodes="Sin,Neg")
    assert [layer.name for layer in result.layers if layer.partition][-1] == "wrong"
    assert names(result.culprits) == ["wrong"]
    assert result.sqnr_without_culprits_db > 50


def test_the_backends_own_fault_is_found():
    m = Model()
    x = m.Conv(m.input(normal(1, 8, 256)), normal(128, 8, 1, scale=0.3), name="before")
    x = m.Conv(x, normal(128, 128, 7, scale=0.03), dilations=[12], pads=[36, 36], name="dilated")
    m.Tanh(x)
    assert error_of(m.bytes(), m.feed) > 50
    result = qnn_ep.compare(m.bytes(), m.feed, disable_quirks="dilated_conv")
    assert names(result.culprits) == ["dilated"]


@pytest.mark.parametrize("length", [2, 3])
def test_layers_that_go_wrong_only_together_are_found(length, monkeypatch, tmp_path):
    """A pass of ours is made to miscompile a run of ops, as a bad fusion would."""
    run = [qnn_ep.Op.Sigmoid, qnn_ep.Op.ElementWiseNeg, qnn_ep.Op.Tanh][-length:]

    prepare = grouping.prepare

    def miscompile(graph, *arguments, **keywords):
        graph = prepare(graph, *arguments, **keywords)
        nodes = list(graph.nodes)
        for end in range(length, len(nodes) + 1):
            if [node.op for node in nodes[end - length : end]] == run:
                nodes[end - 1] = replace(nodes[end - 1], op=qnn_ep.Op.ElementWiseAbs)
        return replace(graph, nodes=nodes)

    monkeypatch.setattr(grouping, "prepare", miscompile)
    m = Model()
    x = m.Sigmoid(m.Sin(m.MatMul(m.input(normal(4, 16)), normal(16, 16, scale=0.2))), name="a")
    m.MatMul(m.Tanh(m.Neg(x, name="b"), name="c"), normal(16, 4))
    result = qnn_ep.compare(m.bytes(), m.feed, out=tmp_path)
    assert all(layer.own_db > 45 for layer in result.layers)
    assert names(result.culprits) == {2: ["c"], 3: ["a", "b", "c"]}[length]
    assert result.sqnr_db < 10 < 45 < result.sqnr_without_culprits_db
    assert names(onnx.load(tmp_path / "culprit.onnx").graph.node) == ["a", "b", "c"][-length:]


def test_values_beyond_half_precision_are_flagged_and_blamed():
    m = Model()
    x = m.MatMul(m.input(normal(4, 16, scale=300)), normal(16, 16, scale=300), name="overflow")
    m.MatMul(x, normal(16, 16, scale=1e-3), name="after")
    result = qnn_ep.compare(m.bytes(), m.feed)
    assert [layer.beyond_half for layer in result.layers] == [True, False]
    assert result.layers[0].peak > 65504
    assert result.culprits[0].name == "overflow"


def test_a_reference_tells_quantization_from_the_backend(conv_chain):
    m = conv_chain([0.04, 1.0, 0.06])
    result = qnn_ep.compare(m.bytes(), m.feed, reference=conv_chain().bytes())
    convs = [layer for layer in result.layers if layer.op == "Conv"]
    assert [(layer.name, layer.tensor) for layer in convs] == [
        (f"conv{i}", f"conv{i}_out0") for i in range(2)
    ] + [("conv2", m.proto().graph.output[0].name)]
    assert all(layer.partition and layer.own_steps <= 1 and layer.peak < 10 for layer in convs)
    assert not result.culprits
    assert result.quantization_culprits[0].name == "conv1"
    assert convs[1].quantization_effect_db < 20 < 30 < convs[2].quantization_effect_db
    assert "Next: qnn-ep quantize" in str(result)
    assert convs[1].quantization_db < 20 < 30 < convs[0].quantization_db

    (output,) = result.outputs
    floats = cpu_session(conv_chain().bytes()).run(None, m.feed)[0]
    assert output.quantization_db == sqnr(floats, cpu_session(m.bytes()).run(None, m.feed)[0])
    assert output.total_db == pytest.approx(output.quantization_db, abs=1)


def test_a_reference_that_does_not_fit_is_an_error(conv_chain, mlp, tmp_path):
    model = conv_chain([0.04] * 3).bytes()
    for reference, message in [
        (tmp_path / "absent.onnx", "cannot read the reference"),
        (b"not a model", "not an ONNX model"),
        (mlp().bytes(), "cannot run the reference"),
    ]:
        with pytest.raises(qnn_ep.InputError, match=message):
            qnn_ep.compare(model, reference=reference)


def test_a_dynamic_model_with_shape_arithmetic_and_random_numbers(break_relu):
    break_relu("wrong")
    m = Model()
    x = m.MatMul(m.input(normal(3, 16), shape=["n", 16]), normal(16, 16))
    x = m.Add(x, m.RandomNormalLike(x, name="noise"))
    x = m.Reshape(x, m.Concat(m.Shape(x, end=1), [2, 8], axis=0), name="split")
    m.MatMul(m.Relu(x, name="wrong"), normal(8, 8))
    result = qnn_ep.compare(m.bytes(), dims={"n": 5})
    assert names(result.culprits) == ["wrong"]
    assert result.sqnr_without_culprits_db > 50
    by_name = {layer.name: layer for layer in result.layers}
    assert (by_name["noise"].partition, by_name["noise"].accumulated_db) == (None, math.inf)
    assert by_name["split"].effect_db > 50


def test_a_size_that_rounding_changes_is_explained():
    m = Model()
    x = m.MatMul(m.input(np.array([[1.0001, 2.0]], np.float32)), np.eye(2, dtype=np.float32))
    m.NonZero(m.Greater(x, 1.0), name="select")
    result = qnn_ep.compare(m.bytes(), m.feed)
    assert result.sqnr_db == -math.inf
    assert "shape [2, 1], but [2, 2] on the CPU" in str(result)
    assert "first seen at NonZero 'select'" in str(result)


def test_external_weights_and_awkward_names(mlp, break_relu, tmp_path):
    break_relu(" a,1 ")
    m, path = mlp(relu_name=" a,{} "), tmp_path / "m.onnx"
    onnx.save(m.proto(), path, save_as_external_data=True, size_threshold=200)
    assert names(qnn_ep.compare(path, m.feed).culprits) == [" a,1 "]


def test_the_written_culprit_holds_its_external_weights(tmp_path):
    m = Model()
    m.MatMul(m.input(normal(4, 16, scale=300)), normal(16, 16, scale=300))
    onnx.save(m.proto(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    result = qnn_ep.compare(tmp_path / "m.onnx", m.feed, out=tmp_path / "out")
    assert error_of(result.files[0], dict(np.load(result.files[1]))) == result.sqnr_db


def test_nodes_with_subgraphs_are_layers(break_relu):
    break_relu("wrong")
    m = Model()
    x = m.MatMul(m.input(normal(4, 16)), normal(16, 16))

    def branch(op):
        node = onnx.helper.make_node(op, [x], [op])
        result = onnx.helper.make_tensor_value_info(op, onnx.TensorProto.FLOAT, [4, 16])
        return onnx.helper.make_graph([node], op, [], [result])

    y = m.If(
        m.input(np.array(True)), then_branch=branch("Neg"), else_branch=branch("Sin"), name="if"
    )
    m.output(m.MatMul(m.Relu(y, name="wrong"), normal(16, 16)))
    result = qnn_ep.compare(m.bytes(), m.feed)
    assert "if" in names(result.layers)
    assert names(result.culprits) == ["wrong"]


def test_only_the_real_run_is_recorded(mlp, tmp_path):
    model = mlp(1).bytes()
    qnn_ep.compare(model, saver_dir=tmp_path / "compared")
    qnn_ep.session(model, saver_dir=tmp_path / "plain").run(None, mlp(1).feed)
    calls = [
        (tmp_path / name / "trace.jsonl").read_text().count("graphAddNode")
        for name in ("compared", "plain")
    ]
    assert calls[0] == calls[1] > 0


def test_the_command_fails_below_a_threshold(mlp, tmp_path):
    path = mlp(1).save(tmp_path / "m.onnx")
    done = command("compare", path, "--min-sqnr", "120", "--json")
    data = json.loads(done.stdout)
    assert (done.returncode, data["ok"], len(data["layers"])) == (1, False, 2)
    assert 50 < data["sqnr_db"] < 120
