import csv
import gc
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import check, normal, open_session, python_calls_during, single

import qnn_ep
from qnn_ep.api import provider_of

X = normal(4, 8)


def linear():
    return single("MatMul", X, normal(8, 8), name="=layer")


def state_of(session):
    return next(s for s in qnn_ep.state() if s.id == provider_of(session).id)


def test_state_describes_every_open_session():
    session = check(linear(), soc_model="SM8650")
    state = state_of(session)
    assert (state.backend, state.soc_model, state.runs) == ("htp", 57, 1)
    assert state.provider_options == {"soc_model": "SM8650"}
    assert state.session_options["session.disable_cpu_ep_fallback"] == "1"
    assert [partition.nodes for partition in state.partitions] == [("=layer",)]
    del session
    assert state.id not in [other.id for other in qnn_ep.state()]


def test_a_listener_gets_the_state_and_then_the_runs():
    m, events = linear(), []
    gc.collect()
    session = check(m)
    number = state_of(session).id
    assert not python_calls_during(lambda: session.run(None, m.feed))
    qnn_ep.add_listener(events.append)
    try:
        session.run(None, m.feed)
        later = state_of(open_session(m)).id
    finally:
        qnn_ep.remove_listener(events.append)
    assert not python_calls_during(lambda: session.run(None, m.feed))
    heard = [
        (e.kind, e.session_id, e.state and e.state.runs) for e in events if e.session_id >= number
    ]
    assert heard == [
        ("session", number, 2), ("run_start", number, None), ("run_end", number, None),
        ("session", later, 0), ("close", later, None),
    ]  # fmt: skip


def test_a_listener_that_fails_does_not_fail_the_run(caplog):
    def listener(event):
        raise ValueError("mine")

    qnn_ep.add_listener(listener)
    try:
        check(linear())
    finally:
        qnn_ep.remove_listener(listener)
    assert "a listener failed on run_start" in caplog.text


def test_the_backends_log_goes_to_logging(caplog):
    with caplog.at_level(logging.INFO, "qnn_ep.backend"):
        check(linear())
    assert any(r.name == "qnn_ep.backend" and r.levelno == logging.INFO for r in caplog.records)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 7e4])
def test_debug_names_an_input_beyond_half_precision(value):
    m, x = linear(), X.copy()
    x[1, 2] = value
    check(m, verify="first").run(None, {"x0": x})
    with pytest.raises(Exception, match=r"'x0' \(read by node '=layer'\) holds .* at element 10"):
        check(m, debug=1).run(None, {"x0": x})


def test_debug_names_an_output_that_overflowed():
    m = single("Mul", np.full(8, 300, "f4"), np.full(8, 300, "f4"), inputs=2, name="square")
    with pytest.raises(Exception, match=r"'square_out0' \(made by node 'square'\) holds"):
        open_session(m, debug=True).run(None, m.feed)


def test_profile_events_are_written_as_qualcomms_csv(tmp_path):
    path = tmp_path / "profile.csv"
    check(linear(), soc_model=52, profiling_level="detailed", profiling_file_path=path)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    names = [row["Event Identifier"] for row in rows]
    assert int(rows[names.index("Simulated (Accelerator exec cycles)")]["Time"]) > 0
    assert any(row["Message"] == "NODE" for row in rows)
    assert not any(name.startswith("=") for name in names)


def test_a_listener_may_wait_for_a_thread_that_asks_for_the_state():
    finished = []

    def listener(event):
        asker = threading.Thread(target=qnn_ep.state, daemon=True)
        asker.start()
        asker.join(30)
        finished.append((event.kind, not asker.is_alive()))

    qnn_ep.add_listener(listener)
    try:
        open_session(linear())
    finally:
        qnn_ep.remove_listener(listener)
    assert {("session", True), ("close", True)} == set(finished)


def test_state_can_be_asked_while_another_thread_opens_and_closes_sessions():
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(lambda: [bool(open_session(linear())) for _ in range(20)])
        while not opening.done():
            assert all(state.backend for state in qnn_ep.state())
            time.sleep(0.001)
    assert all(opening.result())


def test_profile_events_that_nobody_takes_stop_growing():
    m = linear()
    session = check(m, profiling_level="detailed")
    provider_of(session).take_events()
    session.run(None, m.feed)
    each_run = len(provider_of(session).take_events())
    for _ in range(2**15 // each_run + 100):
        session.run(None, m.feed)
    assert 0 < len(provider_of(session).take_events()) <= 2**15 + each_run
