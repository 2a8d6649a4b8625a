"""The table of chips says what the backend says."""

import pytest
from support import python

pytestmark = pytest.mark.slow


def test_half_precision_is_where_the_backend_takes_floats():
    python("""
        import gc
        from support import normal, open_session, plan_of, single
        from qnn_ep.ir.chips import CHIPS
        m, wrong = single("Conv", normal(1, 8, 8, 8), normal(8, 8, 1, 1)), []
        # For v68 the emulator takes floats, and computes them in float32.
        for chip in (each for each in CHIPS if each.architecture > 68):
            options = {"soc_model": chip.number, "worker_process": 0}
            session = open_session(m, allow_cpu=True, **options)
            wrong += [chip.name] * (bool(plan_of(session).partitions) != chip.has_half)
            del session
            gc.collect()
        assert not wrong, wrong
    """)


def test_a_graph_gets_all_of_the_chips_memory_and_long_rows_stay_right():
    python("""
        from support import check, normal, single
        from qnn_ep.api import provider_of
        from qnn_ep.backend import configs
        for length in (2500, 4000, 9000):
            m = single("Conv", normal(1, 128, length), normal(8, 128, 10), strides=[5])
            session = check(m, soc_model=72, verify="off")
        backend = provider_of(session).connection.backend
        graph = type("Graph", (), {"optimization_mode": 0})
        ((_, given),) = configs.graph_configs(backend.options, backend.target, graph)
        assert (given[0], given[8]) == (3, 16)
    """)
