import json
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import Model, command, normal, open_session, qualcomm_session, reference, single

import qnn_ep
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.tools.measure.cycles import Cost
from qnn_ep.tools.quantize import quantize as quantizer
from qnn_ep.tools.quantize.judge import Judgement
from qnn_ep.tools.quantize.search import Candidate, RecipeSearch

pytestmark = pytest.mark.slow

HOSTILE = "<b>&stem"


def sqnr(expected, actual):
    return 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))


def cnn(shape=None, layers=3):
    m = Model(opset=13)
    x = m.input(normal(1, 256, 8, 8), shape=shape)
    for layer in range(layers):
        weights, name = normal(256, 256, 3, 3, seed=layer, scale=0.03), None if layer else HOSTILE
        x = m.Relu(m.Conv(x, weights, normal(256, scale=0.1), pads=[1] * 4, name=name))
    return m


def samples(m, number=4):
    return [{n: normal(*x.shape, seed=1 + i) for n, x in m.feed.items()} for i in range(number)]


def saved(feeds, folder):
    folder.mkdir()
    for number, feed in enumerate(feeds):
        np.savez(folder / f"{number}.npz", **feed)
    return folder


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    source, page = cnn().save(folder / "m.onnx"), folder / "page.html"
    return folder, qnn_ep.quantize(source, samples(cnn()), folder / "q.onnx", report=page)


def test_it_is_faster_and_keeps_the_floor_on_all_three_providers(done):
    folder, result = done
    assert result.ok
    assert (result.calibration_samples, result.held_out_samples) == (3, 1)
    assert [recipe.name for recipe in result.recipes[:3]] == ["float", "a8w8", "a16w8"]
    assert result.chosen.cycles < 0.7 * result.recipes[0].cycles
    out, m = folder / "q.onnx", cnn()
    assert {node.domain for node in onnx.load(out).graph.node} == {""}
    whole = {"session.disable_cpu_ep_fallback": 1}
    on_npu = {"offload_graph_io_quantization": "0"}
    for session in (
        open_session(out, **on_npu),
        cpu_session(out),
        qualcomm_session(out, whole, **on_npu),
    ):
        assert sqnr(reference(m)[0], session.run(None, m.feed)[0]) > 25


def test_the_report_has_the_plot_and_names_as_text(done):
    page = (done[0] / "page.html").read_text(encoding="utf-8")
    assert page.count("<svg") == 2
    assert all(f"<title>sample {number}: " in page for number in range(4))
    assert "&lt;b&gt;&amp;stem" in page
    assert HOSTILE not in page


def test_the_command_gives_the_same_file_from_external_data(done, tmp_path):
    source = tmp_path / "m.onnx"
    onnx.save(cnn().proto(), source, save_as_external_data=True)
    folder = saved(samples(cnn()), tmp_path / "samples")
    finished = command("quantize", source, "--inputs", folder, "--out", tmp_path / "q.onnx")
    assert finished.returncode == 0, finished.stderr
    assert "(chosen" in finished.stdout
    assert "Of 4 samples, 3 calibrated it, 4 were screened on the CPU" in finished.stdout
    assert "qnn_ep.progress" not in finished.stderr
    assert (tmp_path / "q.onnx").read_bytes() == (done[0] / "q.onnx").read_bytes()


def test_a_higher_floor_takes_more_bits_and_sizes_stay_symbolic(tmp_path):
    m = cnn(["batch", 256, 8, 8])
    out = tmp_path / "q.onnx"
    result = qnn_ep.quantize(m.save(tmp_path / "m.onnx"), samples(m), out, min_sqnr=36)
    assert result.recipes[1].score < 36 <= result.chosen.score
    assert {layer.activation_bits for layer in result.layers} != {8}
    feed = {"x0": normal(2, 256, 8, 8)}
    session = open_session(out, offload_graph_io_quantization=False)
    assert sqnr(reference(m, feed)[0], session.run(None, feed)[0]) > 36


def test_a_floor_out_of_reach_exits_1_and_keeps_the_old_file(tmp_path):
    m = single("Conv", normal(1, 8, 8, 8), normal(8, 8, 3, 3))
    folder, out = saved(samples(m), tmp_path / "samples"), tmp_path / "q.onnx"
    out.write_text("old")
    arguments = "--inputs", folder, "--out", out, "--min-sqnr", 120, "--json"
    finished = command("quantize", m.save(tmp_path / "m.onnx"), *arguments)
    assert finished.returncode == 1
    assert "No quantized form reaches 120 dB" in json.loads(finished.stdout)["verdict"]
    assert out.read_text() == "old"


def test_where_float_is_faster_nothing_is_written(tmp_path):
    m = single("Neg", normal(1, 64))  # The conversions cost more than the op.
    with pytest.warns(qnn_ep.QnnWarning, match="Float is faster"):
        result = qnn_ep.quantize(m.save(tmp_path / "m.onnx"), samples(m), tmp_path / "q.onnx")
    assert not result.ok
    assert not (tmp_path / "q.onnx").exists()


def test_a_form_without_the_margin_goes_before_one_that_is_slower_than_float():
    def candidate(name, cycles, score, plan):
        return Candidate(name, [], plan, Cost(cycles, 0, 0), Judgement(score))

    original = candidate("float", 100, 50.0, None)
    ample, close = candidate("ample", 105, 33.0, {}), candidate("close", 89, 25.3, {})
    judge = SimpleNamespace(score=None, has_few_numbers=False)
    search = RecipeSearch(judge, 25.0, None, [original, ample, close])
    assert (search.best(), search.best(original)) == (ample, close)


def test_a_score_of_the_users_sees_every_sample(tmp_path):
    m, seen = cnn(), set()

    def agreement(expected, actual):
        (name,) = expected
        seen.add(expected[name].tobytes())
        return np.mean(expected[name].argmax(1) == actual[name].argmax(1))

    source, out = m.save(tmp_path / "m.onnx"), tmp_path / "q.onnx"
    result = qnn_ep.quantize(source, iter(samples(m)), out, score=agreement, min_score=0.9)
    assert 0.9 <= result.chosen.score <= 1
    assert len(seen) == 4


def test_a_mask_that_no_sample_uses_still_masks(tmp_path):
    m = Model()
    x, keep = m.input(normal(1, 64, 256)), m.input(np.ones((1, 1, 64), "f4"))
    q, k, v = (m.MatMul(x, normal(256, 256, seed=i, scale=0.02)) for i in range(3))
    scores = m.MatMul(q, m.Transpose(k, perm=[0, 2, 1]))
    mask = m.Mul(m.Sub(1.0, keep), np.finfo("f4").min)
    m.MatMul(m.Softmax(m.Add(scores, mask)), v)
    feeds = [{**feed, "x1": m.feed["x1"]} for feed in samples(m, 6)]
    out = tmp_path / "q.onnx"
    # A chip without half precision, so that the result is quantized whatever float costs.
    code = "quantize", m.save(tmp_path / "m.onnx"), "--inputs", saved(feeds, tmp_path / "samples")
    finished = command(*code, "--out", out, "--soc", "SA8540", "--min-sqnr", 20)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    half_masked = {**m.feed, "x1": (np.arange(64) < 32).astype("f4").reshape(1, 1, 64)}
    assert sqnr(reference(m, half_masked)[0], cpu_session(out).run(None, half_masked)[0]) > 20


def test_an_input_that_is_zero_in_every_sample_keeps_its_effect(tmp_path):
    m = cnn(layers=6)  # Enough for quantizing to pay, although the sum stays in float.
    m.Add(m.proto().graph.output[0].name, m.Neg(m.input(normal(1, 256, 8, 8, scale=0.3))))
    feeds = [{**feed, "x1": 0 * feed["x1"]} for feed in samples(m)]
    assert qnn_ep.quantize(m.save(tmp_path / "m.onnx"), feeds, tmp_path / "q.onnx").ok
    assert sqnr(reference(m)[0], cpu_session(tmp_path / "q.onnx").run(None, m.feed)[0]) > 25


def ort_file(folder):
    settings = ort.SessionOptions()
    settings.optimized_model_filepath = str(folder / "m.ort")
    ort.InferenceSession(single("Relu", normal(4)).bytes(), settings, ["CPUExecutionProvider"])
    return folder / "m.ort"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: {"inputs": samples(cnn(), 1) * 3}, "at least 2 different samples"),
        (lambda folder: {"inputs": [{"x0": normal(3)}] * 2}, "sample 0: .*x0"),
        (lambda folder: {"inputs": [{"x0": np.nan * cnn().feed["x0"]}]}, "has NaN"),
        (
            lambda folder: {"inputs": [*samples(cnn()), {"x0": np.inf * cnn().feed["x0"]}]},
            "sample 4: input 'x0' has infinity",
        ),
        (lambda folder: {"model": ort_file(folder)}, r"is in ONNX Runtime's \.ort format"),
        (lambda folder: {"inputs": folder / "none"}, "does not exist"),
        (lambda folder: {"out": folder / "m.onnx"}, r"m\.onnx"),
        (lambda folder: {"out": folder / "m.onnx" / "q.onnx"}, "cannot write"),
        (
            lambda folder: {"model": folder / "q.onnx", "out": folder / "r.onnx"},
            "already quantized",
        ),
        (lambda folder: {"min_score": 1}, "together"),
    ],
)
def test_bad_input_is_refused_before_the_long_work(done, monkeypatch, change, message):
    monkeypatch.setattr(quantizer, "prepared", lambda *_: pytest.fail("the work began"))
    folder = done[0]
    given = {"model": folder / "m.onnx", "inputs": samples(cnn()), "out": folder / "new.onnx"}
    with pytest.raises(qnn_ep.InputError, match=message):
        qnn_ep.quantize(**given | change(folder))
