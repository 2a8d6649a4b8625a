"""A Linux ARM64 board whose NPU cannot be reached, with Qualcomm's library for real devices.

`.ci/arm64` runs it, as a Snapdragon X Elite.
"""

import csv
import os
import pickle
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx.parser import parse_model

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.backend.discovery import find_backend
from qnn_ep.backend.library import load_library
from qnn_ep.cli.demo import build_model
from qnn_ep.tools.doctor import diagnose

pytestmark = pytest.mark.filterwarnings("ignore::qnn_ep.QnnWarning")
BASELINE = Path(__file__).parents[2] / "benchmarks" / "operators.csv"


@pytest.fixture
def saver(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_UNIT_TEST_ENABLE_QNN_SAVER", "1")


def test_the_library_tells_its_chip():
    library = load_library(find_backend("htp"))
    assert library.is_on_device
    assert (library.chip.name, library.chip.architecture, library.chip.vtcm_mb) == (
        "SC8380XP",
        73,
        8,
    )


def test_a_session_names_the_missing_driver():
    with pytest.raises(qnn_ep.BackendError, match=r"cannot open the NPU: libcdsprpc\.so cannot"):
        qnn_ep.session(build_model())


def test_doctor_names_it_too():
    findings = diagnose({}).findings
    assert "Snapdragon X Elite" in next(each.detail for each in findings if each.check == "chip")
    problems = [each.detail for each in findings if each.status == "problem"]
    assert [text.split(";")[0] for text in problems] == [
        "libcdsprpc.so cannot be loaded",
        "there is no /dev/fastrpc-cdsp",
    ]


@pytest.mark.usefixtures("saver")
def test_a_saver_dump_is_for_the_detected_chip():
    session = qnn_ep.session(build_model(), saver_dir=os.environ["DUMP"])  # `.ci/arm64` builds it.
    session.run(None, {"image": np.ones((1, 3, 32, 32), "f4")})
    assert not provider_of(session).refusals()
    assert provider_of(session).connection.backend.target.soc == 60


@pytest.mark.usefixtures("saver")
def test_it_validates_the_operator_cases_that_the_emulator_computes():
    with BASELINE.open(encoding="utf-8") as file:
        computed = {row["case"] for row in csv.DictReader(file) if row["htp"] == "computed"}
    cases = pickle.loads(Path(os.environ["CASES"]).read_bytes())
    sample = sorted(computed & set(cases))[::20]
    assert len(sample) > 100
    for name in sample:
        settings = ort.SessionOptions()
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        assert provider_of(qnn_ep.session(cases[name], settings)).state().partitions, name


@pytest.mark.usefixtures("saver")
def test_it_does_refuse():
    """The test above would pass with a library that accepts anything."""

    @qnn_ep.builder("Relu")
    def with_the_wrong_shape(b, x):
        return b.emit(qnn_ep.Op.Relu, b.emit(qnn_ep.Op.Relu, x, shape=(5,)), shape=x.shape)

    text = '<ir_version: 10, opset_import: ["": 21]> g (float[4] x) => (y) { y = Relu(x) }'
    try:
        session = qnn_ep.session(parse_model(text).SerializeToString())
    finally:
        qnn_ep.remove_builder(with_the_wrong_shape)
    assert "the backend rejects" in str(provider_of(session).refusals()[0])


@pytest.mark.usefixtures("saver")
def test_the_policy_that_prefers_an_npu_picks_it():
    qnn_ep.register()
    settings = ort.SessionOptions()
    settings.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_NPU)
    session = ort.InferenceSession(build_model(), settings)
    assert session.get_providers()[0] == qnn_ep.get_ep_name()
