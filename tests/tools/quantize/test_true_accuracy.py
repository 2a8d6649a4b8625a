"""What `quantize` reports holds for every sample, and for every part of an output."""

import numpy as np
import onnx
import pytest
from support import Model, normal, open_session, reference, single

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.tools.model import samples as reading
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import read_outline
from qnn_ep.tools.quantize.criterion import Criterion
from qnn_ep.tools.quantize.roles import assign_roles
from qnn_ep.tools.quantize.views import agreements, tallied, views_of

pytestmark = pytest.mark.slow

WIDTH = 512  # From here, reading the weights makes float the slower form.


def weights(columns=WIDTH, seed=0):
    return normal(WIDTH, columns, seed=seed, scale=WIDTH**-0.5)


def mlp(columns=WIDTH, opset=21):
    m = Model(opset)
    x = m.Relu(m.MatMul(m.input(normal(4, WIDTH)), weights()))
    return m, m.MatMul(m.Relu(m.MatMul(x, weights(seed=1))), weights(columns, 2))


def feeds(scales):
    return [{"x0": normal(4, WIDTH, seed=1 + n, scale=x)} for n, x in enumerate(scales)]


def quantized(model, samples, folder, **options):
    source = folder / "m.onnx"
    source.write_bytes(model if isinstance(model, bytes) else model.bytes())
    result = qnn_ep.quantize(source, samples, folder / "q.onnx")
    return result, open_session(folder / "q.onnx", offload_graph_io_quantization=False, **options)


def test_a_rare_quiet_group_in_a_subfolder_keeps_the_reported_accuracy(tmp_path):
    m, samples = mlp()[0], feeds([1] * 300 + [0.02] * 3)
    for number, feed in enumerate(samples):
        folder = tmp_path / "samples" / ("day" if number < 300 else "night")
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"{number}.npz", **feed)
    result, session = quantized(m, tmp_path / "samples", tmp_path)
    assert result.recipes[1].score < 10  # With 8 bits, which suit all the others.
    assert "303 were screened on the CPU, and 4 held out and the 3 worst ran" in str(result)
    for feed in (samples[0], *samples[-3:]):
        assert (
            sqnr(reference(m, feed)[0], session.run(None, feed)[0]) > result.chosen.score - 1 > 24
        )


def roles_of(source, scratch):
    specs = read_outline(single("Relu", normal(4)).bytes())[0]
    return assign_roles(reading.read_samples(source, specs, scratch), ())


def test_calibration_takes_every_class_and_the_loudest_sample(tmp_path):
    samples = [{"x0": normal(4, seed=n, scale=99 if n == 777 else 1)} for n in range(1020)]
    _, calibration, held_out = roles_of(samples * 2, tmp_path)
    assert (len(calibration), len(held_out), {*calibration} & {*held_out}) == (128, 4, set())
    assert 777 in calibration
    assert {n % 8 for n in calibration} == {n // 128 for n in calibration} == {*range(8)}


def test_an_endless_iterator_that_reuses_its_array_is_cut(tmp_path, monkeypatch):
    def endless(x):
        while True:
            x += 1
            yield {"x0": x}

    monkeypatch.setattr(reading, "MOST_STREAMED", 5)
    found = roles_of(endless(np.zeros(4, "f4")), tmp_path).samples
    assert ([feed["x0"][0] for feed in found], found.is_cut) == ([1, 2, 3, 4, 5], True)


def test_few_numbers_get_a_safe_form(tmp_path):
    m = mlp(1)[0]
    result, _ = quantized(m, feeds([1] * 9), tmp_path)
    assert "only 36 numbers in all" in str(result)
    assert {layer.activation_bits for layer in result.layers} == {16}
    assert 4 not in {layer.weight_bits for layer in result.layers}
    assert [each.measure for each in result.agreements] == ["order"]


def test_scores_survive_beside_boxes(tmp_path):
    m, x = mlp()
    boxes = m.Mul(m.Sigmoid(m.MatMul(x, weights(4, 3))), 640.0)
    scores = m.Sigmoid(m.Add(m.MatMul(x, 4 * weights(400, 4)), -2.0))
    m.Transpose(m.Concat(boxes, scores, axis=1))
    result, session = quantized(m, feeds([1] * 9), tmp_path)
    want, got = (y[0][4:] > 0.5 for y in (reference(m), session.run(None, m.feed)))
    assert (want & got).sum() >= 0.95 * want.sum() > 50
    (agreement,) = result.agreements
    assert (agreement.measure, agreement.value > 0.95) == ("scores_kept", True)


@pytest.mark.parametrize(
    ("head", "measures"),
    [
        (lambda m, x: m.Softmax(x), ["top_class"]),
        (lambda m, x: m.Div(e := m.Exp(x), m.ReduceSum(e, [1])), ["top_class"]),
        (lambda m, x: m.Add(m.MatMul(x, normal(64, 10)), normal(10)), ["top_class"]),
        (lambda m, x: m.LayerNormalization(x, normal(64)), ["cosine"]),
        (lambda m, x: m.MatMul(x, normal(64, 1)), ["order"]),
        (lambda m, x: m.MatMul(m.Reshape(x, [1, -1]), normal(512, 1)), ["order"]),
        (lambda m, x: m.Sigmoid(x), ["scores_kept"]),
        (lambda m, x: m.ArgMax(x), ["equal"]),
        (lambda m, x: m.Reshape(x, [2, 4, 8, 8]), []),
    ],
)
def test_the_form_of_an_output_decides_what_is_shown(head, measures):
    m = Model()
    head(m, m.input(normal(8, 64)))
    graph = OnnxGraph.load(m.bytes())
    outputs = [{graph.outputs[0]: reference(m, {"x0": normal(8, 64, seed=n)})[0]} for n in range(8)]
    views = list(views_of(graph, Criterion(graph, outputs), outputs[0]))
    same = agreements(views, [tallied(views, each, each) for each in outputs])
    other = agreements(
        views, [tallied(views, *pair) for pair in zip(outputs, outputs[::-1], strict=True)]
    )
    assert [each.measure for each in same] == measures
    assert all(a.value > 0.999 > 0.8 > b.value for a, b in zip(same, other, strict=True))


@pytest.mark.parametrize("opset", [7, 9])
def test_a_model_of_ir_version_3(tmp_path, opset):
    m = mlp(opset=opset)[0]
    model = m.proto()
    model.ir_version, constants = 3, model.graph.initializer
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(x.name, 1, x.dims) for x in constants
    )
    _, session = quantized(model.SerializeToString(), feeds([1] * 4), tmp_path)
    assert sqnr(reference(m)[0], session.run(None, m.feed)[0]) > 25


def parsed(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    arrays = (onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    model.graph.initializer.extend(arrays)
    return model.SerializeToString()


def test_the_usual_branch_of_an_if_is_quantized_and_the_other_still_runs(tmp_path):
    model = parsed(
        """g (float[4, 512] x0, int64 rate) => (float[4, 512] y) { wide = Equal(rate, high)
        y = If(wide) <
            then_branch = a () => (float[4, 512] p) {
                h = MatMul(x0, w) i = Relu(h) p = MatMul(i, v) },
            else_branch = b () => (float[4, 512] p) { p = MatMul(x0, w) }> }""",
        w=weights(), v=weights(seed=1), high=np.array(16000),
    )  # fmt: skip
    rates = [16000] * 5 + [8000]
    samples = [x | {"rate": np.array(n)} for x, n in zip(feeds([1] * 6), rates, strict=True)]
    result, session = quantized(model, samples, tmp_path, allow_cpu=True)
    assert [layer.weight_bits for layer in result.layers] == [8, 8]
    assert sqnr(*(s.run(None, samples[0])[0] for s in (cpu_session(model), session))) > 25
    assert [label[:2] for label in provider_of(session).state().cpu_nodes] == ["Eq", "If"]
    assert "MatMul" not in {node.op_type for node in onnx.load(tmp_path / "q.onnx").graph.node}
    on_cpu = [cpu_session(each) for each in (model, tmp_path / "q.onnx")]
    usual, other = (sqnr(*(s.run(None, samples[n])[0] for s in on_cpu)) for n in (0, 5))
    assert 25 < usual < 70 < other


def test_the_error_of_a_state_adds_up_as_in_the_application(tmp_path):
    model = parsed(
        """g (float[4, 512] x0, float[4, 512] state) => (float[4, 512] y, float[4, 512] next) {
        h = MatMul(x0, w) next = Add(state, h) y = MatMul(next, v) }""",
        w=weights(), v=weights(seed=1),
    )  # fmt: skip
    original, state, samples = cpu_session(model), np.zeros((4, WIDTH), "f4"), []
    for feed in feeds([1] * 40):
        samples.append(feed | {"state": state})
        y, state = original.run(None, samples[-1])
    result, _ = quantized(model, samples, tmp_path)
    assert "its own state, in 'state'" in str(result)
    session, state = cpu_session(tmp_path / "q.onnx"), samples[0]["state"]
    for feed in samples:
        got, state = session.run(None, feed | {"state": state})
    assert sqnr(y, got) > result.samples[-1].on_cpu - 0.5 > 24


@pytest.mark.parametrize("shape", [(1, WIDTH), (4, WIDTH)])
def test_a_bias_with_two_axes(tmp_path, shape):
    m, x = mlp()
    m.Gemm(x, weights(seed=5), normal(*shape))
    _, session = quantized(m, feeds([1] * 3), tmp_path)
    assert sqnr(reference(m)[0], session.run(None, m.feed)[0]) > 25
