import json

import numpy as np
import onnx
import pytest
from support import Model, command, normal

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.ir.source import SourceNode
from qnn_ep.tools.model.arithmetic import arithmetic


def state_of(model, **options):
    session = qnn_ep.session(model, **options)
    return provider_of(session).state()


def test_a_model_that_runs_whole_has_no_causes_and_keeps_its_names(mlp):
    result = qnn_ep.explain(mlp().bytes())
    assert (result.share, result.causes, result.traps) == (1, (), ())
    assert [partition.share for partition in result.partitions] == [1]
    products = [node for node in result.nodes if node.op == "Gemm"]
    assert [node.name for node in products] == [f"/block.{i}/MatMul" for i in range(3)]
    assert all(node.provider_name != node.name for node in products)
    assert all(node.name.startswith("/block.") for node in result.nodes)


def test_the_provider_name_is_what_cpu_nodes_takes(mlp):
    model = mlp().bytes()
    node = next(node for node in qnn_ep.explain(model).nodes if node.op == "Gemm")
    (cause,) = qnn_ep.explain(model, cpu_nodes=node.provider_name).causes
    assert (cause.stage, cause.nodes) == ("option", (node.name,))


def test_it_agrees_with_a_session(mlp):
    model, options = mlp().bytes(), {"cpu_nodes": "/block.1/Relu"}
    result, state = qnn_ep.explain(model, **options), state_of(model, **options)
    assert len(result.partitions) == len(state.partitions) == 2
    on_cpu = {node.provider_name for node in result.nodes if node.partition is None}
    assert on_cpu == set(state.cpu_nodes)


def test_the_root_cause_stands_for_the_nodes_behind_it():
    m = Model()
    x = m.MatMul(m.input(normal(8, 8)), normal(8, 8), name="product")
    y = m.Cast(m.NonZero(x, name="root"), to=onnx.TensorProto.FLOAT)
    for _ in range(30):
        y = m.Tanh(y)
    result = qnn_ep.explain(m.bytes())
    (cause,) = result.causes
    assert (cause.op, cause.nodes, len(cause.followers)) == ("NonZero", ("root",), 31)
    assert "Where" in cause.fix
    assert {node.cause for node in result.nodes if node.op == "Tanh"} == {"root"}
    assert len(str(result).splitlines()) < 12


def test_causes_are_grouped_and_ranked_by_arithmetic(user_builder):
    @user_builder("Relu")
    @user_builder("MatMul")
    def decline(b, *inputs):
        qnn_ep.require(False, f"'{b.node.name}' is unwelcome")

    m = Model()
    x = m.input(normal(32, 32))
    for _ in range(4):
        x = m.Gemm(m.Relu(x), normal(32, 32, scale=0.1))
    m.MatMul(x, normal(32, 64))
    result = qnn_ep.explain(m.bytes())
    total = 4 * 32**2 + 4 * 32**3 + 32 * 32 * 64
    assert [(cause.op, len(cause.nodes)) for cause in result.causes] == [("MatMul", 1), ("Relu", 4)]
    assert result.causes[0].share == pytest.approx(32 * 32 * 64 / total)
    assert result.share == pytest.approx(4 * 32**3 / total)
    assert [trap.kind for trap in result.traps] == ["many_partitions"]


def test_a_refusal_by_the_backend_is_in_its_own_words(user_builder):
    @user_builder("Relu")
    def relu(b, x):
        return b.emit(qnn_ep.Op.ElementWiseAbs, x, x, shape=x.shape)

    m = Model()
    m.Relu(m.input(normal(4)))
    (cause,) = qnn_ep.explain(m.bytes()).causes
    (reason,) = state_of(m.bytes()).cpu_nodes.values()
    assert (cause.stage, cause.reason) == ("validator", reason)


def test_shares_follow_the_sizes_of_a_dynamic_model():
    m = Model()
    m.MatMul(m.input(normal(1, 8), shape=["a", 8]), normal(8, 8), name="first")
    m.MatMul(m.input(normal(1, 8), shape=["b", 8]), normal(8, 8, seed=1), name="second")
    by_dims = qnn_ep.explain(m.bytes(), dims={"a": 3, "b": 1})
    by_inputs = qnn_ep.explain(m.bytes(), {"x0": normal(3, 8), "x1": normal(1, 8)})
    for result in (by_dims, by_inputs):
        assert {node.name: node.share for node in result.nodes} == {"first": 0.75, "second": 0.25}
        assert result.partitions[0].dynamic
        assert not result.notes
    assert "assumed for b" in qnn_ep.explain(m.bytes(), dims={"a": 3}).notes[0]


def test_a_shape_that_the_npu_refuses_is_reported(user_builder):
    @user_builder("Relu")
    def relu(b, x):
        qnn_ep.require(x.shape[0] != 777, "not this size")
        return b.emit(qnn_ep.Op.Relu, x)

    m = Model()
    m.MatMul(m.Relu(m.input(normal(1, 8), shape=["n", 8]), name="picky"), normal(8, 8))
    assert qnn_ep.explain(m.bytes(), dims={"n": 4}).share == 1
    result = qnn_ep.explain(m.bytes(), dims={"n": 777})
    assert [node.name for node in result.nodes if node.partition is None] == ["picky"]
    assert [(c.nodes, c.reason) for c in result.causes] == [(("picky",), "not this size")]


def test_a_model_that_random_inputs_cannot_run_is_still_explained():
    m = Model()
    m.MatMul(m.Reshape(m.input(normal(6), shape=["n"]), [-1, 3]), normal(3, 3))
    result = qnn_ep.explain(m.bytes())
    assert result.nodes
    assert any("did not run" in note for note in result.notes)


@pytest.mark.parametrize(("mask", "kinds"), [(-10000.0, ["mask_in_range"]), (-20.0, [])])
def test_a_mask_that_swallows_a_range_is_a_trap(mask, kinds):
    m = Model()
    masked = m.Add(m.input(normal(2, 8)), m.Mul(m.input(normal(8)), mask), name="masked")
    m.Softmax(m.qdq(masked, -mask / 250, np.uint8(250)))
    traps = qnn_ep.explain(m.bytes()).traps
    assert [trap.kind for trap in traps] == kinds
    assert all(trap.nodes == ("masked",) and "-1e+04" in trap.message for trap in traps)


def test_a_constant_beyond_half_precision_has_its_fix():
    m = Model()
    m.MatMul(m.Add(m.input(normal(2, 8)), normal(8) * 1e6, name="big"), normal(8, 8))
    (cause,) = qnn_ep.explain(m.bytes()).causes
    assert (cause.nodes, cause.fix.split()[0]) == (("big",), "Rescale")


def test_a_quantized_node_computed_in_float_is_a_trap(user_builder):
    @user_builder("Tanh")
    def in_two_steps(b, x):  # The value between them has no calibrated range.
        return b.emit(qnn_ep.Op.Tanh, b.emit(qnn_ep.Op.ElementWiseMultiply, x, x))

    m, grid = Model(), (0.02, np.uint8(128))
    x = m.qdq(m.Sigmoid(m.qdq(m.input(normal(4, 8)), *grid)), *grid)
    m.qdq(m.Tanh(x, name="slow"), *grid)
    traps = qnn_ep.explain(m.bytes()).traps
    assert [(trap.kind, trap.nodes) for trap in traps] == [("quantized_in_float", ("slow",))]


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "expected"),
    [
        ("Conv", [(1, 4, 8, 8), (6, 2, 3, 3), (1, 6, 6, 6)], {}, 6 * 36 * 18),
        ("ConvTranspose", [(1, 4, 8), (4, 2, 3), (1, 2, 10)], {}, 32 * 6),
        ("Gemm", [(5, 3), (5, 7), (3, 7)], {"transA": 1}, 105),
        ("MatMul", [(2, 3, 5), (5, 7), (2, 3, 7)], {}, 210),
        ("Einsum", [(2, 3, 5), (2, 5, 7), (2, 3, 7)], {"equation": "...ij,...jk->...ik"}, 210),
        ("ReduceSum", [(4, 5), (4,)], {}, 20),
        ("Transpose", [(4, 5), (5, 4)], {}, 0),
    ],
)
def test_arithmetic(op, shapes, attributes, expected):
    names = tuple(map(str, range(len(shapes))))
    node = SourceNode(op, names[:-1], names[-1:], attributes)
    assert arithmetic(node, lambda name: shapes[int(name)]) == expected


@pytest.mark.parametrize("tool", [qnn_ep.explain, qnn_ep.compare, qnn_ep.profile])
def test_bad_input_is_named(tool, mlp, tmp_path):
    m = mlp(1, shape=["batch", 4, 16])
    (tmp_path / "text.onnx").write_text("not a model")
    for arguments, keywords, message in [
        ([tmp_path / "absent.onnx"], {}, "cannot read the model"),
        ([tmp_path / "text.onnx"], {}, "cannot load"),
        ([m.proto()], {}, "path or bytes"),
        ([m.bytes(), {"y": 1}], {}, "no input 'y'"),
        ([m.bytes()], {"dims": {"bach": 2}}, "did you mean 'batch'"),
        ([m.bytes(), m.feed], {"dims": {"batch": 2}}, "not both"),
        ([m.bytes()], {"cpu_node": "Relu"}, "did you mean 'cpu_nodes'"),
    ]:
        with pytest.raises(qnn_ep.InputError, match=message):
            tool(*arguments, **keywords)


def test_the_command_prints_names_as_text(mlp, tmp_path):
    name = "[red]\x1b[2J\nrelu"
    path = mlp(1, relu_name=name).save(tmp_path / "m.onnx")
    done = command("explain", path, "--option", "cpu_nodes=Relu", "--all")
    assert done.returncode == 0
    assert r"[red]\x1b[2J\nrelu" in done.stdout
    assert "\x1b" not in done.stdout
    data = json.loads(command("explain", path, "--option", "cpu_nodes=Relu", "--json").stdout)
    assert data["causes"][0]["nodes"] == [name]
