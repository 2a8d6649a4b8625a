import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Model, assert_outputs, check, normal, open_session, python, reference

import qnn_ep

pytestmark = pytest.mark.slow

PRELUDE = """
        import os, sys, numpy as np, onnxruntime as ort, pytest, qnn_ep
        from support import *
        m = single("MatMul", normal(4, 8), normal(8, 8))
"""


def network(seed):
    m = Model()
    rows = m.Gather(normal(50, 16, seed=seed), m.input([[1, 2, 3]], "ids"))
    m.Relu(m.MatMul(rows, normal(16, 16, seed=seed, scale=0.2)))
    return m


def test_eight_threads_on_one_session(backend):
    m = network(0)
    session = open_session(m, backend_type=backend)
    feeds = [{"ids": m.feed["ids"] + 5 * index} for index in range(8)]

    def work(feed):
        expected = reference(m, feed)
        for _ in range(40):
            assert_outputs(session, feed, expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, feeds))


def test_eight_sessions_opened_run_and_closed_in_parallel(backend):
    def work(seed):
        m = network(seed)
        expected = reference(m)
        for _ in range(3):
            session = open_session(m, backend_type=backend, soc_model=(57, 60, 69)[seed % 3])
            for _ in range(10):
                assert_outputs(session, m.feed, expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("options", [{"soc_model": 30}, {"soc_model": 72}, {"vtcm_mb": 2}], ids=str)
def test_a_chip_that_would_break_an_open_session_is_refused(options):
    m = network(0)
    session = check(m)
    with pytest.raises(qnn_ep.OptionError, match="would break the open one on soc_model=60"):
        open_session(m, **options)
    assert_outputs(session, m.feed, reference(m))


def test_that_chip_is_fine_once_the_other_session_is_closed():
    python(PRELUDE + "        check(m); check(m, soc_model=72); check(m, vtcm_mb=2); check(m)")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_use_after_fork_raises_and_advises_spawn():
    python(
        PRELUDE
        + """
        session = check(m)
        if os.fork() == 0:
            with pytest.raises(Exception, match="spawn"):
                session.run(None, m.feed)
            with pytest.raises(Exception, match="spawn"):
                open_session(m)
            del session
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        assert_outputs(session, m.feed, reference(m))
        """
    )


def test_unregistering_with_an_open_session():
    python(
        PRELUDE
        + """
        session = check(m)
        ort.unregister_execution_provider_library(qnn_ep.get_ep_name())
        assert_outputs(session, m.feed, reference(m))
        del session
        check(m)
        """
    )


@pytest.mark.parametrize(
    "ending",
    [
        "kept = check(m), check(dynamic)",
        "cycle = [check(m)]; cycle.append(cycle); sys.modules['os'].kept = check(dynamic)",
        "kept = check(m); qnn_ep.add_listener(print); sys.exit(0)",
    ],
)
def test_exiting_with_open_sessions(ending):
    python(
        PRELUDE
        + "        dynamic = Model(); dynamic.Tanh(dynamic.input(normal(3), shape=['n']))\n"
        + " " * 8
        + ending
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs an interval timer")
@pytest.mark.parametrize("delay", [0.005, 0.05, 0.2])
def test_ctrl_c_during_a_compile_reaches_the_caller(delay):
    code = """
        import signal
        check(m)
        big = Model()
        x = big.input(normal(1, 16, 32, 32))
        for seed in range(150):
            x = big.Relu(big.Conv(x, normal(16, 16, 3, 3, seed=seed), pads=[1] * 4))
        model = big.bytes()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, float(sys.argv[1]))
        with pytest.raises(KeyboardInterrupt):
            open_session(model, allow_cpu=True)
        check(m)
    """
    python(PRELUDE + code, delay)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("step", "count", "most_kib_each"),
    [
        ("session.run(None, m.feed)", 5000, 0.2),
        ("open_session(model).run(None, m.feed)", 300, 20),
        ("shapes.run(None, {'x0': normal(1 + next(numbers), 8)})", 300, 20),
    ],
    ids=["runs", "sessions", "shapes"],
)
def test_memory_stays_flat(step, count, most_kib_each):
    code = f"""
        import gc, itertools, warnings
        warnings.simplefilter("ignore")
        dynamic = Model()
        dynamic.MatMul(dynamic.input(normal(4, 8), shape=["n", 8]), normal(8, 8))
        model, numbers = m.bytes(), itertools.count()
        session, shapes = check(m), check(dynamic)

        def resident_kib_after(count):
            for _ in range(count):
                {step}
            gc.collect()
            qnn_ep._native.release_free_memory()
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * os.sysconf("SC_PAGESIZE") / 1024

        before = resident_kib_after({count} // 6)
        print((resident_kib_after({count}) - before) / {count})
    """
    growth = float(python(PRELUDE + code).splitlines()[-1])
    print(f"{growth:.2f} KiB each")
    assert growth < most_kib_each
