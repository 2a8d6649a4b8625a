"""Each way of treating the weights wins something."""

import numpy as np
import pytest
from support import Model, normal, open_session, reference

import qnn_ep
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.tools.quantize import quantize as quantizer
from qnn_ep.tools.quantize.network import Network

pytestmark = pytest.mark.slow


def feeds(m, offset=0):
    return [{"x0": offset + normal(*m.feed["x0"].shape, seed=n)} for n in range(1, 7)]


def a16w8_db(m, samples, folder):
    """On a sample that calibration has not seen."""
    source, out = m.save(folder / "m.onnx"), folder / "q.onnx"
    with pytest.warns(qnn_ep.QnnWarning, match="No quantized form"):
        result = qnn_ep.quantize(source, samples, out, min_sqnr=200)
    return next(recipe.score for recipe in result.recipes if recipe.name == "a16w8")


def test_a_layer_that_hardly_matters_gets_4_bits(tmp_path):
    m = Model()
    x = m.input(normal(4, 1024))
    faint = m.MatMul(x, normal(1024, 1024, scale=3e-4), name="faint")
    m.Add(m.MatMul(x, normal(1024, 1024, seed=1, scale=0.03), name="main"), faint)
    out = tmp_path / "q.onnx"
    result = qnn_ep.quantize(m.save(tmp_path / "m.onnx"), feeds(m), out)
    assert {x.name.split("/")[0]: x.weight_bits for x in result.layers if x.weight_bits} == {
        "faint": 4,
        "main": 8,
    }
    assert result.chosen.cycles < 0.9 * min(recipe.cycles for recipe in result.recipes[:3])
    for session in (cpu_session(out), open_session(out, offload_graph_io_quantization=False)):
        assert sqnr(reference(m)[0], session.run(None, m.feed)[0]) > 25


def test_smoothing_tames_a_norms_outliers(tmp_path, monkeypatch):
    m, gain = Model(), np.where(np.arange(128) % 32, 1, 30).astype("f4")
    x = m.LayerNormalization(m.input(normal(16, 128)), gain, np.zeros(128, "f4"))
    m.MatMul(x, normal(128, 64) / gain[:, None])
    smoothed = a16w8_db(m, feeds(m), tmp_path)
    monkeypatch.setattr(quantizer, "smoothed", lambda *_: ())
    assert smoothed > a16w8_db(m, feeds(m), tmp_path) + 6


def test_the_bias_takes_up_the_mean_error_of_the_weights(tmp_path, monkeypatch):
    m, w = Model(), normal(128, 64)
    m.Add(m.MatMul(m.input(normal(16, 128)), w), -8 * w.sum(0))
    corrected = a16w8_db(m, feeds(m, 8), tmp_path)
    monkeypatch.setattr(Network, "_bias", lambda *_: None)
    assert corrected > a16w8_db(m, feeds(m, 8), tmp_path) + 6
