import numpy as np
import onnxruntime as ort
import pytest
from support import Model, check, normal, python, qnn_ops, single

import qnn_ep

X = normal(2, 8)


def relu():
    return single("Relu", X).bytes()


def placed_on(session):
    return {group.ep_name for group in session.get_provider_graph_assignment_info()}


def recording_options():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def test_Resize_DownSample_Linear_AlignCorners():
    m = Model()
    x = m.qdq(m.input(np.arange(8, dtype="f4").reshape(1, 1, 2, 4)), 7 / 255, np.uint8(0))
    y = m.Resize(
        x, None, [1, 1, 0.6, 0.6], mode="linear", coordinate_transformation_mode="align_corners"
    )
    m.qdq(y, 7 / 255, np.uint8(0))
    session = check(m, backend_type="htp", atol=7 / 255, rtol=0)
    assert session.get_outputs()[0].shape == [1, 1, 1, 2]
    assert qnn_ops(session).count("Dequantize") == 1  # The Resize itself is quantized.


def test_an_ordinary_session_takes_the_provider_by_name(backend):
    qnn_ep.register()
    qnn_ep.register()
    providers = [(qnn_ep.get_ep_name(), {"backend_type": backend})]
    session = ort.InferenceSession(relu(), recording_options(), providers=providers)
    assert placed_on(session) == {"PyQnnExecutionProvider"}
    np.testing.assert_allclose(session.run(None, {"x0": X})[0], X.clip(0), rtol=1e-6)


def test_the_plugin_convention_works_without_register():
    python("""
        import onnxruntime as ort, qnn_ep
        from support import normal, single
        assert qnn_ep.get_ep_names() == [qnn_ep.get_ep_name()]
        ort.register_execution_provider_library("any name", qnn_ep.get_library_path())
        devices = [d for d in ort.get_ep_devices() if d.ep_name == qnn_ep.get_ep_name()]
        options = ort.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices(devices, {})
        m = single("Relu", normal(4))
        (y,) = ort.InferenceSession(m.bytes(), options).run(None, m.feed)
        assert abs(y - normal(4).clip(0)).max() < 1e-6
        qnn_ep.register()
    """)


def test_default_options_compute_in_half_precision_as_a_device_does():
    x = np.full(64, 1.0001, "f4")
    session = check(single("Mul", x, x, inputs=2))
    np.testing.assert_allclose(session.run(None, {"x0": x, "x1": x})[0], 1, rtol=1e-6)


def test_session_raises_a_bad_option():
    with pytest.raises(qnn_ep.OptionError, match=r"'soc_modle'.*'soc_model'"):
        qnn_ep.session(relu(), soc_modle=60)


def test_session_options_can_be_used_again_with_the_same_provider_options():
    options = recording_options()
    for _ in range(2):
        assert placed_on(qnn_ep.session(relu(), options, soc_model=57)) == {qnn_ep.get_ep_name()}
    with pytest.raises(qnn_ep.OptionError, match="use new ones"):
        qnn_ep.session(relu(), options)


def test_a_bad_option_that_onnxruntime_swallows_is_still_a_warning():
    qnn_ep.register()
    with pytest.warns(qnn_ep.QnnWarning, match="vtcm_mb"):
        ort.InferenceSession(relu(), providers=[(qnn_ep.get_ep_name(), {"vtcm_mb": "lots"})])


def test_disabled_fallback_names_the_node_and_the_reason():
    with pytest.raises(qnn_ep.BackendError, match=r"LinearRegressor 'odd one'.*no builder"):
        check(
            single(
                "LinearRegressor", X, name="odd one", domain="ai.onnx.ml", coefficients=[1.0] * 8
            )
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"", "is empty"),
        (b"\x08\x07garbage\xff", "cannot load"),
        (None, "No such file"),
    ],
)
def test_what_is_not_a_model_is_named(tmp_path, content, message):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(qnn_ep.InputError, match=message):
        qnn_ep.session(path)


def test_opening_a_session_imports_no_heavy_package(tmp_path):
    model = single("Relu", X).save(tmp_path / "m.onnx")
    code = """
        import sys, qnn_ep
        qnn_ep.session(sys.argv[1])
        assert not {"onnx", "jinja2", "rich"} & sys.modules.keys()
    """
    python(code, model)
