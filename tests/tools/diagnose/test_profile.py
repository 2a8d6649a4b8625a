import csv
import itertools
import json

import pytest
from support import Model, check, normal

import qnn_ep

CYCLES = "Simulated (Accelerator exec cycles)"


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_estimates_are_those_that_a_session_writes(mlp, tmp_path):
    model, options = mlp().bytes(), {"cpu_nodes": "/block.1/Relu"}
    result = qnn_ep.profile(model, **options)
    path = tmp_path / "events.csv"
    qnn_ep.session(
        model, soc_model=52, profiling_level="basic", profiling_file_path=path, **options
    )
    written = [int(row["Time"]) for row in read_csv(path) if row["Event Identifier"] == CYCLES]
    estimates = [partition.estimate for partition in result.partitions]
    assert [estimate.cycles for estimate in estimates] == written
    assert len(written) == 2
    assert all(0 < e.cycles_low <= e.cycles <= e.cycles_high and e.bytes_read for e in estimates)
    text = str(result)
    assert "not a measurement" in text
    assert "say nothing about a device" in text
    assert "on the CPU" in text


def test_events_are_mapped_to_onnx_nodes(mlp):
    result = qnn_ep.profile(mlp(2).bytes())
    assert {node.name: node.op for node in result.nodes if node.op} == {
        f"/block.{i}/{op}": op for i in range(2) for op in ("MatMul", "Relu")
    }
    assert sum(node.share for node in result.nodes) == pytest.approx(1)
    assert all(node.qnn_ops for node in result.nodes if node.op)


@pytest.mark.usefixtures("cpu_backend")
def test_the_cpu_backend_is_no_emulator_and_has_no_estimate(mlp):
    result = qnn_ep.profile(mlp(1).bytes(), backend_type="cpu")
    assert not result.emulated
    assert [partition.estimate for partition in result.partitions] == [None]


def test_a_soc_without_estimates_is_kept_and_noted(mlp):
    result = qnn_ep.profile(mlp(1).bytes(), soc_model="SM8750")
    assert (result.soc, result.partitions[0].estimate) == ("SM8750", None)
    assert "SA8255" in result.notes[0]


def test_a_session_that_is_open_is_not_disturbed(mlp):
    m = mlp(1)
    session = check(m)
    before = session.run(None, m.feed)[0]
    qnn_ep.profile(m.bytes())
    assert (session.run(None, m.feed)[0] == before).all()


def test_a_dynamic_model_is_profiled_at_the_given_size_alone(mlp):
    model = mlp(1, shape=["n", 4, 16]).bytes()
    small = qnn_ep.profile(model, {"x": normal(1, 4, 16)}, precompile_shapes="n=2")
    large = qnn_ep.profile(model, dims={"n": 512})
    assert len(small.partitions) == 1
    assert small.partitions[0].estimate.cycles < large.partitions[0].estimate.cycles


def test_the_trace_and_the_csv_keep_names_as_text(mlp, tmp_path):
    model = mlp(2, relu_name='=cmd("{}")#7,\x1b é').bytes()
    trace, table = tmp_path / "trace.json", tmp_path / "events.csv"
    result = qnn_ep.profile(model, trace=trace, profiling_file_path=table)
    assert "\x1b" not in str(result)
    identifiers = [row["Event Identifier"] for row in read_csv(table)]
    assert CYCLES in identifiers
    assert sum(name.startswith("'=cmd(") for name in identifiers) >= 2

    title, whole, *spans = json.loads(trace.read_text())["traceEvents"]
    assert "emulator" in title["args"]["name"]
    assert [span["name"] for span in spans] == [node.name for node in result.nodes]
    assert '=cmd("1")#7,\x1b é' in [span["name"] for span in spans]
    assert all(a["ts"] + a["dur"] == b["ts"] for a, b in itertools.pairwise(spans))
    assert sum(span["dur"] for span in spans) == whole["dur"] > 0


def test_a_product_that_waits_for_its_weights_is_near_its_floor():
    m = Model()
    m.Relu(m.MatMul(m.input(normal(1, 2048)), normal(2048, 2048, scale=0.02), name="wide"))
    result = qnn_ep.profile(m.bytes())
    (partition,), (wide,) = result.partitions, [x for x in result.nodes if x.name == "wide"]
    assert 0.6 < partition.floor_cycles / partition.estimate.cycles <= 1
    assert wide.floor_cycles == partition.floor_cycles
    assert f"The floor is {wide.floor_cycles:,} cycles" in str(result)


def test_the_estimate_is_shared_by_cost_and_not_by_size():
    m = Model()
    x = m.Relu(m.MatMul(m.input(normal(64, 512)), normal(512, 512, scale=0.05), name="wide"))
    m.Softmax(m.TopK(m.Reshape(x, [4, -1]), [100], outputs=2, name="slow")[0])
    result = qnn_ep.profile(m.bytes())
    cycles = {node.name: node.estimated_cycles or 0 for node in result.nodes}
    assert sum(cycles.values()) == pytest.approx(result.partitions[0].estimate.cycles, abs=10)
    assert cycles["slow"] > 5 * cycles["wide"]
    assert "estimating both sides of" in str(result)
