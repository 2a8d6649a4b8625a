"""Checks that assert where a model runs, as well as what it computes."""

import re
import sys

import numpy as np
import onnxruntime as ort

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.saver import recording

UNCHECKED = {"verify": "off", "worker_process": False}
default_options = {}  # See tests/compiler/conftest.py.


def open_session(model, *, allow_cpu=False, optimize=False, config=None, **options):
    """ONNX Runtime's own rewrites are off unless `optimize`, so the provider sees every node."""
    session_options = ort.SessionOptions()
    session_options.log_severity_level = 4
    session_options.intra_op_num_threads = 1
    if not optimize:
        session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if not allow_cpu:
        session_options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for key, value in (config or {}).items():
        session_options.add_session_config_entry(key, str(value))
    source = model.bytes() if hasattr(model, "feed") else model
    return qnn_ep.session(source, session_options, **{**default_options, **options})


def reference(model, feed=None):
    return cpu_session(model.bytes()).run(None, feed or model.feed)


def plan_of(session):
    """The first plan for the main graph."""
    return next(plan for plan in provider_of(session).plans if not plan.graph.is_subgraph)


def qnn_ops(session):
    """The type of every op that the backend was given."""
    variants = [variant for node in provider_of(session).nodes for variant in node.variants]
    return [op.type for v in variants if v.executable for op in v.executable.ops]


def assert_outputs(session, feed, expected, rtol=None, atol=None):
    """By default floats get room for half precision, and other types none."""
    actual = session.run(None, feed)
    for info, got, want in zip(session.get_outputs(), actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), info.name
        relative = absolute = 0.0
        if want.dtype.kind == "f":
            relative, absolute = (
                1e-2,
                2e-3 * float(np.abs(want[np.isfinite(want)]).max(initial=0.05)),
            )
        relative, absolute = relative if rtol is None else rtol, absolute if atol is None else atol
        if not recording.computes():  # The outputs are zeros, so the replay gives the verdict.
            recording.store_expected(info.name, want, rtol=relative, atol=absolute)
        elif relative or absolute:
            np.testing.assert_allclose(
                got.astype("f8"), want, relative, absolute, err_msg=info.name
            )
        else:
            np.testing.assert_array_equal(got, want, err_msg=info.name)


def check(model, *, expected=None, rtol=None, atol=None, **options):
    """Assert that the whole model runs on the backend and agrees with the CPU provider."""
    session = open_session(model, **options)
    assert_outputs(session, model.feed, expected or reference(model), rtol, atol)
    return session


def check_declined(model, reason, **options):
    """Assert that a node is left to the CPU for a reason that matches, with the right result."""
    session = check(model, allow_cpu=True, **options)
    reasons = [str(refusal) for refusal in plan_of(session).refusals]
    assert any(re.search(reason, text) for text in reasons), reasons
    return session


def qualcomm_session(model, config=None, **options):
    """A session on Qualcomm's own provider, as a peer."""
    import onnxruntime_qnn

    name = onnxruntime_qnn.get_ep_name()
    if not any(device.ep_name == name for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    session_options = ort.SessionOptions()
    session_options.log_severity_level = 4
    for key, value in (config or {}).items():
        session_options.add_session_config_entry(key, str(value))
    devices = [device for device in ort.get_ep_devices() if device.ep_name == name][:1]
    options = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "soc_model": "60", **options}
    session_options.add_provider_for_devices(devices, options)
    return ort.InferenceSession(str(model), session_options, enable_fallback=False)


def python_calls_during(action):
    """The files of the package that `action` enters."""
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_filename))
    try:
        action()
    finally:
        sys.setprofile(None)
    return [name for name in entered if name.startswith(tuple(qnn_ep.__path__))]
