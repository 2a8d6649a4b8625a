"""The options of Qualcomm's provider that a deployment uses."""

import json
import warnings
import zipfile

import numpy as np
import onnxruntime as ort
import pytest
from support import (
    Model,
    check,
    normal,
    open_session,
    python_calls_during,
    qnn_ops,
    reference,
    single,
)

import qnn_ep
from qnn_ep.backend import power
from qnn_ep.backend.library import Library

X = normal(4, 8)


def linear():
    return single("MatMul", X, normal(8, 8))


def test_the_lowered_graph_is_written_as_json(tmp_path):
    m = Model()
    m.Softmax(m.Transpose(m.input(X)))
    check(m, dump_json_qnn_graph=1, json_qnn_graph_dir=tmp_path / "graphs")
    graph = json.loads((tmp_path / "graphs" / "qnn_0.json").read_text())["graph"]
    assert {"Transpose", "Softmax"} <= {node["type"] for node in graph["nodes"].values()}
    assert all(
        name in graph["tensors"] for n in graph["nodes"].values() for name in n["input_names"]
    )
    assert graph["tensors"]["x0"]["dims"] == [4, 8]


def test_each_partition_is_written_as_a_dlc(tmp_path):
    m = Model()
    m.Softmax(m.Neg(m.MatMul(m.input(X), normal(8, 8), name="first")), name="second")
    apart = {"cpu_nodes": "Neg", "allow_cpu": True, "keep_small_partitions": True}
    check(m, dump_qnn_ir_dlc=1, dump_qnn_ir_dlc_dir=tmp_path / "é", **apart)
    files = sorted((tmp_path / "é").iterdir())
    assert [file.name for file in files] == ["qnn_0.dlc", "qnn_1.dlc"]
    assert all(zipfile.is_zipfile(file) for file in files)
    assert [b"Softmax" in file.read_bytes() for file in files] == [False, True]


def test_a_gelu_that_is_not_fused_is_more_exact():
    m = Model()
    m.Gelu(m.MatMul(m.input(normal(32, 64)), normal(64, 64, scale=0.2)))
    fused, apart = (
        np.abs(check(m, fuse_activations=x, atol=0.1).run(None, m.feed)[0] - reference(m)[0]).mean()
        for x in (True, False)
    )
    assert apart < fused / 2


def run_options(**entries):
    options = ort.RunOptions()
    options.log_severity_level = 4
    for key, value in entries.items():
        options.add_run_config_entry(f"qnn.{key}", value)
    return options


def test_performance_modes_reach_the_backend_and_then_stay_out_of_python():
    m = linear()
    with warnings.catch_warnings(action="error"):  # A vote that the backend refuses is a warning.
        session = check(m, htp_performance_mode="burst", rpc_control_latency=100)
    options = run_options(
        htp_perf_mode="burst", htp_perf_mode_post_run="Power_Saver", rpc_control_latency="10"
    )
    session.run(None, m.feed, options)
    assert not python_calls_during(lambda: session.run(None, m.feed, options))
    with pytest.raises(Exception, match=r"'brust' for option 'qnn\.htp_perf_mode'.*'burst'"):
        session.run(None, m.feed, run_options(htp_perf_mode="brust"))


def test_a_power_config_has_the_published_layout():
    dcvs, polling = (np.frombuffer(c, "<u4").tolist() for c in power.mode_configs("burst", 7))
    assert dcvs == [1, 7, 1, 0, 0x10, 1, 40, 0, 0, 1, 0xA0, 0xA0, 0xA0, 1, 0xA0, 0xA0, 0xA0]
    assert polling == [3, 9999]


def test_dynamic_options():
    m = linear()
    session = check(m)
    session.set_ep_dynamic_options({"ep.dynamic.qnn_htp_performance_mode": "balanced"})
    session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"})
    with pytest.raises(Exception, match="did you mean 'default'"):
        session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Defualt"})


def test_an_op_package_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(qnn_ep.OptionError, match=r"missing\.so.*backendRegisterOpPackage"):
        open_session(linear(), op_packages=f"MyOp:{tmp_path}/missing.so:MyInterfaceProvider:CPU")


def test_a_node_is_lowered_to_the_op_of_its_package(monkeypatch):
    # The backend's own package stands in for a user's, and needs no registering.
    monkeypatch.setattr(Library, "register", lambda self, packages: None)
    package = "Elu:unused.so:qti.aiswInterfaceProvider"
    session = check(single("Elu", X, alpha=0.5), op_packages=package, worker_process=False)
    assert qnn_ops(session) == ["Elu"]
    with pytest.raises(qnn_ep.BackendError, match="rejects Elu"):
        check(single("Elu", X), op_packages="Elu:unused.so:OtherInterfaceProvider")


@pytest.mark.parametrize(
    "options", [{"enable_htp_fp16_precision": 1}, {"device_id": 0, "htp_arch": 75}], ids=str
)
def test_the_backend_takes(options):
    check(linear(), **options)
