import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, check_declined, normal, plan_of

X = normal(4, 8)


def linear(m, x, **attributes):
    return m.MatMul(x, normal(8, 8, scale=0.3), **attributes)


def placement(session):
    plan = plan_of(session)
    return [[n.name for n in p.nodes] for p in plan.partitions], {
        r.node.name: r.stage for r in plan.refusals
    }


def test_a_path_through_the_cpu_splits_the_partition():
    m = Model()
    a = linear(m, m.input(X), name="a")
    m.Add(linear(m, m.Neg(a, name="host"), name="b"), a, name="c")
    session = check(m, allow_cpu=True, cpu_nodes="host")
    assert placement(session) == ([["a"], ["b", "c"]], {"host": "option"})


@given(st.data())
def test_any_graph_with_any_cpu_nodes_is_partitioned_validly(data):
    m, on_cpu = Model(), []
    values = [m.input(X)]
    for index in range(data.draw(st.integers(2, 12))):
        operands = [data.draw(st.sampled_from(values)) for _ in range(2)]
        values.append(m.Tanh(m.Add(*operands, name=f"add{index}"), name=f"tanh{index}"))
        on_cpu += data.draw(st.sets(st.sampled_from([f"add{index}", f"tanh{index}"]), max_size=1))
    config = {"session.record_ep_graph_assignment_info": 1}
    options = {"cpu_nodes": on_cpu, "keep_small_partitions": 1}
    session = check(m, allow_cpu=True, config=config, atol=0.02, **options)
    groups = session.get_provider_graph_assignment_info()
    actual = {n.name for g in groups if g.ep_name == "CPUExecutionProvider" for n in g.get_nodes()}
    assert actual == set(on_cpu)


@pytest.mark.filterwarnings("ignore:'x' in cpu_nodes matches no node")
@pytest.mark.parametrize("names", ["Tanh", "layer.1/act", "*1/*", ["x"] * 9000 + ["Tanh"]], ids=len)
def test_cpu_nodes_takes_types_names_and_wildcards(names):
    m = Model()
    m.Tanh(linear(m, m.input(X), name="layer.0/fc"), name="layer.1/act")
    session = check_declined(m, "cpu_nodes", cpu_nodes=names)
    assert placement(session) == ([["layer.0/fc"]], {"layer.1/act": "option"})


def sandwich():
    m = Model()
    x = m.Neg(linear(m, m.input(X), name="heavy"), name="host0")
    m.Neg(m.Relu(x, name="cheap"), name="host1")
    return m


def test_a_few_cheap_nodes_between_cpu_nodes_stay_on_the_cpu():
    partitions, refused = placement(check(sandwich(), allow_cpu=True, cpu_nodes="Neg"))
    assert (partitions, refused["cheap"]) == ([["heavy"]], "cost")


def test_small_partitions_can_be_kept():
    session = check(sandwich(), allow_cpu=True, cpu_nodes="Neg", keep_small_partitions=True)
    assert placement(session)[0] == [["heavy"], ["cheap"]]


def test_the_cheap_arithmetic_that_decides_a_shape_stays_in_float32():
    m = Model()
    counts = m.MatMul(m.input(np.ones((1, 8), "f4")), np.eye(8, 1, dtype="f4"), name="heavy")
    length = m.Ceil(m.Add(counts, 1e-4, name="nudge"))  # Half precision would lose the nudge.
    m.Range(0.0, m.Squeeze(length), 1.0)
    partitions, refused = placement(check(m, allow_cpu=True))
    assert (partitions, refused["nudge"]) == ([["heavy"]], "cost")


def test_much_elementwise_work_is_worth_the_crossing():
    m = Model()
    x = m.Neg(m.input(normal(64, 512)))
    for _ in range(10):
        x = m.Tanh(x)
    assert len(plan_of(check(m, allow_cpu=True, cpu_nodes="Neg")).partitions) == 1


@pytest.mark.parametrize(("offload", "on_cpu"), [(1, 2), (0, 0)])
def test_offload_graph_io_quantization(offload, on_cpu):
    m = Model()
    m.qdq(m.Relu(m.qdq(m.input(X), 0.05, np.uint8(128))), 0.05, np.uint8(0))
    session = check(m, allow_cpu=True, offload_graph_io_quantization=offload, atol=0.051)
    partitions, refused = placement(session)
    assert (len(partitions), len(refused)) == (1, on_cpu)


def test_the_weights_of_a_cpu_node_stay_with_it():
    m = Model()
    weights = m.DequantizeLinear(np.eye(8, dtype="i1"), 0.5, name="dq")
    m.MatMul(linear(m, m.input(X), name="npu"), weights, name="host")
    session = check(m, allow_cpu=True, cpu_nodes="host")
    assert placement(session) == ([["npu"]], {"dq": "follows", "host": "option"})
