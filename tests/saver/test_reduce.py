import numpy as np
import pytest
from support import Model, normal, open_session
from support.dumps import (
    Graph,
    crashing_graph,
    graph_with_a_repeated_name,
    record_model,
    small_model,
)

import qnn_ep
from qnn_ep.backend.discovery import find_backend
from qnn_ep.saver.piece import take_piece
from qnn_ep.saver.reader import read_trace
from qnn_ep.saver.replay import replay
from qnn_ep.saver.trace import Param
from qnn_ep.saver.trial import Bench

pytestmark = pytest.mark.slow

UINT32, BOOL = 0x0132, 0x0508
WEIGHT = normal(576, seed=7)


def unfinalizable_graph():
    """Each op is valid, but HTP cannot finalize this spelling of an RMS norm."""
    g = Graph()
    x = g.filler(g.input(normal(1, 1, 576)), 10)
    axes = Param("axes", g.constant(np.uint32([2]), UINT32)), Param("keep_dims", None, BOOL, 1)
    y = g.op("ElementWisePower", x, g.constant(np.float32([2])), name="secret_square")
    y = g.op("ReduceMean", y, dims=(1, 1, 1), params=axes)
    y = g.op("ElementWiseSquareRoot", g.op("ElementWiseAdd", y, g.constant(np.float32([1e-5]))))
    y = g.op("ElementWiseMultiply", x, g.op("ElementWiseDivide", g.constant(np.float32([1])), y))
    g.filler(g.op("ElementWiseMultiply", g.constant(WEIGHT), y), 10)
    return g


def test_a_failure_to_finalize_is_reduced_and_scrubbed(cli, tmp_path):
    unfinalizable_graph().write(tmp_path / "dump")
    result = cli("reduce", "dump", "--out", "small", "--scrub", "--json").json
    assert (result["ops_before"], result["complete"]) == (27, True)
    assert result["ops_after"] <= 7
    assert "secret_square" in [op["onnx_node"] for op in result["ops"]]
    (failure,) = replay("small", compiled=True).findings
    assert (failure.function, failure.status, failure.call) == (
        "graphFinalize",
        1002,
        result["failure"]["call"],
    )
    for path in (tmp_path / "small").iterdir():
        assert b"secret" not in path.read_bytes()
        assert WEIGHT[:4].tobytes() not in path.read_bytes()


def test_a_crash_is_reduced(cli, tmp_path):
    crashing_graph().write(tmp_path / "dump")
    done = cli("reduce", "dump", "--out", "small")
    assert done.status == 0
    assert "from 7 ops to 1" in done.out
    assert "empty " in done.out
    assert "graphFinalize crashed with SIGFPE" in replay("small").summary


def test_a_rejected_tensor_is_reduced(cli, tmp_path):
    graph_with_a_repeated_name().write(tmp_path / "dump")
    result = cli("reduce", "dump", "--out", "small", "--scrub", "--json").json
    assert (result["ops_after"], result["failure"]["status"]) == (0, 7003)
    assert replay("small").findings[0].status == 7003
    assert sum(call.tensor is not None for call in read_trace("small").calls) == 2


def test_an_unknown_op_is_reduced(cli, tmp_path):
    g = Graph()
    g.op("NoSuchOp", g.filler(g.input(normal(2, 8)), 4))
    g.write(tmp_path / "dump")
    result = cli("reduce", "dump", "--out", "small", "--json").json
    assert [op["type"] for op in result["ops"]] == ["NoSuchOp"]


@pytest.mark.parametrize("scrub", [(), ("--scrub",)])
def test_a_wrong_result_is_traced_to_its_cause(cli, tmp_path, cpu_backend, scrub):
    g = Graph()
    x = g.filler(g.input(normal(2, 8)), 4)
    big = g.constant(np.full(8, 3000, "f4"))
    # Overflows half precision too, but to no effect.
    masked = g.op("ElementWiseMultiply", g.op("ElementWiseMultiply", x, big), big, name="harmless")
    x = g.op("ElementWiseMultiply", g.op("Tanh", masked), big)
    y = g.op("ElementWiseMultiply", x, big, name="overflow")
    g.filler(
        g.op(
            "Tanh",
            g.op(
                "ElementWiseMultiply",
                g.op("ElementWiseSquareRoot", g.op("ElementWiseAbs", y)),
                g.constant(np.full(8, 3e-4, "f4")),
            ),
        ),
        2,
    )
    g.write(tmp_path / "dump")
    result = cli("reduce", "dump", "--out", "small", *scrub, "--json").json
    assert result["failure"]["kind"] == "output"
    assert len(result["ops"]) == 1
    assert result["ops"][0]["onnx_node"] in ("overflow", "ElementWiseAbs", "ElementWiseSquareRoot")
    assert not replay("small").ok
    assert replay("small", backend="cpu").ok


def test_sixteen_bit_graphs_get_a_float_reference(cpu_backend):
    m = Model()
    x = m.qdq(m.input(normal(1, 3, 6, 6)), 1e-4, np.uint16(32768))
    stored = np.random.default_rng(0).integers(-127, 128, (4, 3, 3, 3), np.int8)
    weights = m.DequantizeLinear(stored, np.float32([1, 2, 3, 4]) / 500, np.zeros(4, "i1"), axis=0)
    m.qdq(m.Conv(x, weights), 2e-5, np.uint16(0))  # The range cuts off both ends.
    (actual,) = record_model(m, "dump")
    trace = read_trace("dump")
    bench = Bench(find_backend("htp"), None, in_float=True)
    (computed,) = bench.reference(take_piece(trace, trace.runs[0])).values()
    np.testing.assert_allclose(computed, actual, atol=1e-3)
    assert (actual.min(), actual.max()) == (0, pytest.approx(65535 * 2e-5))


def test_a_dump_that_does_not_fail_is_refused(cli, dump, tmp_path, cpu_backend):
    done = cli("reduce", dump, "--out", "small")
    assert (done.status, (tmp_path / "small").exists()) == (2, False)
    assert "the results agree" in done.err
    assert cli("reduce", dump, "--out", dump, "--atol", "0", "--rtol", "0").status == 2
    assert cli("reduce", dump, "--out", "small", "--atol", "0", "--rtol", "0").status == 0


def test_a_context_binary_cannot_be_reduced(cli):
    m = small_model()
    session = open_session(m)
    with qnn_ep.record("dump"):
        session.run(None, m.feed)
    done = cli("reduce", "dump", "--out", "small")
    assert done.status == 2
    assert "context binary" in done.err


def test_a_spent_budget_still_gives_a_failing_dump(cli, tmp_path):
    crashing_graph().write(tmp_path / "dump")
    result = cli("reduce", "dump", "--out", "small", "--budget", "0", "--json").json
    assert (result["ops_after"], result["complete"]) == (7, False)
    assert not replay("small").ok
