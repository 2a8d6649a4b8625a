"""Where a graph is kept, its form is chosen by the compiler's estimate."""

import pytest
from support import assert_outputs, open_session, reference
from support.optimizations import U8, Net, cycles

import qnn_ep
from qnn_ep.api import provider_of


def normalized_signal():
    """The rules of thumb lose on it."""
    m = Net(U8)
    x = m.held(m.InstanceNormalization(m.fed(1, 32, 800), [1.0] * 32, [0.0] * 32))
    m.conv(m.held(m.Gelu(x)), 32, 32, 3, strides=[2])
    return m


def attention():
    m = Net()
    m.attention(m.fed(1, 68, 128), 68, 4, 32)
    return m


@pytest.mark.parametrize("make", [normalized_signal, attention])
def test_a_compiled_model_is_no_slower_than_any_plain_session(tmp_path, make):
    m, mode = make(), "htp_graph_finalization_optimization_mode"
    forms = {}, {"rewrites": "-all"}, {"rewrites": "-longer_finalize"}, {mode: 3}
    costs = [cycles(open_session(m, soc_model=52, profiling_level="basic", **x)) for x in forms]
    source, out = m.save(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    estimate = qnn_ep.compile_model(source, out, soc_model=52, allow_cpu=False).estimate
    assert estimate.floor < estimate.cycles <= 1.011 * min(costs) < max(costs)
    assert_outputs(open_session(out, soc_model=52), m.feed, reference(m), 0.05, 0.15)


def test_only_a_session_with_a_cache_searches(tmp_path):
    def estimate(**options):
        session = open_session(attention(), soc_model="SM8650", worker_process=1, **options)
        return provider_of(session).nodes[0].variants[0].estimated

    assert estimate() is None
    assert estimate(cache_dir=tmp_path).estimated_for == 52
