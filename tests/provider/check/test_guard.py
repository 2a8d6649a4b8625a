"""Under the default options, a later run is as right as the first."""

import re

import numpy as np
import pytest
from support import Model, assert_outputs, normal, open_session, python_calls_during, reference

import qnn_ep
from qnn_ep import _native
from qnn_ep.api import provider_of
from qnn_ep.ir.source import ELEMENT_TYPES
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.provider.check import margins
from qnn_ep.provider.check.trust import Flag


def state(session):
    return provider_of(session).state()


def assert_right(session, m, **feed):
    for got, want in zip(session.run(None, feed), reference(m, feed), strict=True):
        assert sqnr(want, got) > 35


def cubes(rows=4):
    m = Model()
    x = m.MatMul(m.input(normal(4, 16), "x", [rows, 16]), normal(16, 16, scale=0.25))
    m.Mul(m.Mul(x, x), x, name="cube")
    return m


def test_inputs_like_those_checked_run_natively_and_others_are_checked():
    m, counts = cubes(), []
    session = open_session(m)
    for seed, scale in enumerate([0, 0, 1, 1, 0.5, 1.1, 8, 4, 0]):
        assert_right(session, m, x=normal(4, 16, seed=seed, scale=scale))
        counts.append(state(session).checks)
    assert counts == [1, 1, 2, 2, 2, 2, 3, 3, 3]
    feed = {"x": normal(4, 16, seed=99)}
    assert python_calls_during(lambda: session.run(None, feed)) == []


@pytest.mark.parametrize("rows", [4, "rows"])
@pytest.mark.parametrize("scale", [100, 1e-3], ids=["overflow", "underflow"])
def test_a_later_input_beyond_half_precision_is_repaired(scale, rows):
    m = cubes(rows)
    session = open_session(m, allow_cpu=True)
    for count in (4, 4, 4) if rows == 4 else (2, 3, 9, 11):
        assert_right(session, m, x=normal(count, 16))
    with pytest.warns(qnn_ep.QnnWarning, match="'cube' on the CPU"):
        assert_right(session, m, x=normal(count, 16, scale=scale))
    assert [each.nodes[0][:6] for each in state(session).partitions] == ["MatMul"]


def test_a_constant_input_earns_no_trust_even_in_the_cache(user_builder, tmp_path):
    def reversed_rows(b, x):  # Right if all rows are alike.
        return b.onnx.Gather(x, b.constant([3, 2, 1, 0]))

    reversed_rows.version = "1"
    user_builder("Identity")(reversed_rows)
    m = Model()
    m.Relu(m.Identity(m.input(normal(4, 16), "x")))
    for fill in (0, 2):
        session = open_session(m, allow_cpu=True, cache_dir=tmp_path)
        assert_right(session, m, x=np.full((4, 16), fill, "f4"))
    session = open_session(m, allow_cpu=True, cache_dir=tmp_path)
    with pytest.warns(qnn_ep.QnnWarning, match="Identity"):
        assert_right(session, m, x=np.abs(normal(4, 16)))


def test_inputs_earn_trust_together():
    m = Model()
    m.Mul(m.input(normal(64), "x"), m.input(normal(64), "y"))
    session, zeros, large = open_session(m, allow_cpu=True), np.zeros(64, "f4"), normal(64) * 500
    assert_right(session, m, x=large, y=zeros)
    assert_right(session, m, x=zeros, y=large)
    with pytest.warns(qnn_ep.QnnWarning, match="has overflowed"):
        assert_right(session, m, x=large, y=large)


def test_the_cache_keeps_trust_and_an_outline_reads_its_model_when_it_must(tmp_path):
    m = cubes()
    path = m.save(tmp_path / "m.onnx")
    for checks in (1, 0):
        session = qnn_ep.session(path, cache_dir=tmp_path / "cache")
        assert_right(session, m, x=normal(4, 16, seed=checks))
        assert state(session).checks == checks
    assert provider_of(session).outline
    with pytest.warns(qnn_ep.QnnWarning, match="'cube' on the CPU"):
        assert_right(session, m, x=normal(4, 16, scale=100))
    assert "cube" in state(session).cpu_nodes
    assert len(qnn_ep.state()[-1].partitions) == 1


def test_an_outline_whose_model_is_gone_says_that_it_cannot_check(tmp_path):
    m = cubes()
    path = m.save(tmp_path / "m.onnx")
    for _ in range(2):
        assert_right(session := qnn_ep.session(path, cache_dir=tmp_path / "cache"), m, **m.feed)
    path.unlink()
    with pytest.warns(qnn_ep.QnnWarning, match="not checked.*has changed"):
        assert_right(session, m, x=m.feed["x"] * 4)


def test_a_rare_row_of_a_table_is_seen():
    m, table = Model(), normal(50, 16)
    table[37] *= 3000
    x = m.Gather(table, m.input(np.zeros((1, 4), "i8"), "ids"))
    x = m.MatMul(m.Relu(m.MatMul(x, normal(16, 32, scale=2))), normal(32, 16, scale=2))
    m.LayerNormalization(x, np.ones(16, "f4"))
    session = open_session(m)
    assert_right(session, m, ids=np.array([[0, 49, 5, 9]]))
    with pytest.warns(qnn_ep.QnnWarning, match="at a smaller scale"):
        assert_right(session, m, ids=np.array([[3, 37, 5, 40]]))


def coherent_sum(rows=1):
    """The sum is 60 times larger if the signs agree, at the same magnitude of the input."""
    m = Model()
    total = m.MatMul(m.input(normal(1, 4096), "x", [rows, 4096]), np.full((4096, 8), 100, "f4"))
    m.Sin(m.Div(total, 1e3 * 50))
    return m


@pytest.mark.parametrize("rows", [1, "rows"])
def test_a_tensor_with_little_room_is_watched(rows, tmp_path):
    m, signs = coherent_sum(rows), np.float32([1] * 2100 + [-1] * 1996)
    counts = [1] if rows == 1 else [1, 2, 5]
    for checks in (len(counts), 0):
        session = open_session(m, allow_cpu=True, cache_dir=tmp_path)
        for count in counts:
            assert_right(session, m, x=np.tile(signs, (count, 1)))
        found = state(session)
        assert (found.checks, found.cpu_nodes, len(found.partitions[0].nodes)) == (checks, {}, 3)
    feed = {"x": np.tile(signs[::-1], (count, 1))}
    assert python_calls_during(lambda: session.run(None, feed)) == []
    signs[:-9] = 1
    with pytest.warns(qnn_ep.QnnWarning, match="has overflowed"):
        assert_right(session, m, x=np.tile(signs, (count, 1)))


def test_the_tools_take_a_graph_with_watches():
    m, feed = coherent_sum(), {"x": np.float32([[1] * 2100 + [-1] * 1996])}
    assert len(qnn_ep.explain(m.bytes(), feed).nodes) == 3
    assert "MatMul" in str(qnn_ep.profile(m.bytes(), feed))


def test_a_spot_check_finds_what_no_range_shows(user_builder, monkeypatch):
    monkeypatch.setattr(margins, "_SHARE_OF_SPOT_CHECKS", 1e9)
    user_builder("Abs")(lambda b, x: b.onnx.Identity(x))
    m = Model()
    m.Abs(m.Sub(m.input(normal(64), "x"), 1.0))
    session, checked = open_session(m, allow_cpu=True), []
    for run in range(1, 15):
        assert_right(session, m, x=np.linspace(1 + run / 99, 3, 64, dtype="f4"))
        checked += [run] * (state(session).checks - len(checked))
    assert checked == [1, 3, 6]
    with pytest.warns(qnn_ep.QnnWarning, match="Abs"):
        assert_right(session, m, x=np.linspace(0.1, 3, 64, dtype="f4"))


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_no_number_in_an_input_gives_what_the_cpu_gives(odd, is_first):
    m, x = cubes(), normal(4, 16)
    x[2, 5] = odd
    session = open_session(m, allow_cpu=True)
    if not is_first:
        assert_right(session, m, **m.feed)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], reference(m, {"x": x})[0])
    assert_right(session, m, **m.feed)
    assert (state(session).cpu_nodes, state(session).partitions[0].check) == ({}, "passed")
    with pytest.raises(Exception, match="'x' holds NaN or infinity"):
        open_session(m).run(None, {"x": x})


def test_minus_infinity_in_a_mask_is_an_ordinary_value():
    m, mask = Model(), np.triu(np.full((8, 8), -np.inf, "f4"), 1)
    m.Softmax(m.Add(m.input(normal(8, 8), "x"), m.input(mask, "mask")))
    session = open_session(m)
    for seed in range(3):
        assert_right(session, m, x=normal(8, 8, seed=seed), mask=mask)
    assert state(session).checks == 1


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_bad_index_in_a_later_run_is_an_error(is_computed):
    m = Model()
    ids = m.input(np.array([1, 2]), "ids")
    m.Gather(m.Relu(m.input(normal(10, 8), "x")), m.Add(ids, 1) if is_computed else ids)
    session = open_session(m)
    for ids in ([1, 6], [3, 8]):
        assert_right(session, m, x=m.feed["x"], ids=np.array(ids))
    assert state(session).checks == 1
    with pytest.raises(Exception, match=r"out of data bounds|graphExecute"):
        session.run(None, m.feed | {"ids": np.array([2, 11])})


def test_integers_that_outgrow_32_bits_inside_are_repaired():
    m = Model()
    m.Mod(m.Mul(m.input(np.array([5, 9]), "x"), 1000003), 50000)
    session = open_session(m, allow_cpu=True)
    assert_outputs(session, m.feed, reference(m))
    with pytest.warns(qnn_ep.QnnWarning, match="has overflowed"):
        assert_outputs(session, feed := {"x": np.array([5, 30000])}, reference(m, feed))


def test_an_input_that_the_cpu_rejects_does_not_end_checking():
    m = Model()
    ratio = m.Cast(
        m.Div(m.input(np.full(8, 4, "i4"), "n"), m.input(np.full(8, 2, "i4"), "d")), to=1
    )
    m.Exp(m.Mul(m.input(normal(8), "x"), ratio), name="large")
    session = open_session(m, allow_cpu=True)
    with pytest.warns(qnn_ep.QnnWarning, match="is not checked"):
        session.run(None, m.feed | {"d": np.zeros(8, "i4")})
    with pytest.warns(qnn_ep.QnnWarning, match="'large' on the CPU"):
        assert_right(session, m, **m.feed | {"x": normal(8) + 8})


def test_dynamic_quantization_by_channel_is_checked_in_an_old_opset():
    m = Model(11)
    stored, scale, zero = m.DynamicQuantizeLinear(m.input(normal(4, 32)), outputs=3)
    sums = m.MatMulInteger(stored, (normal(32, 16) * 30).astype("i1"), zero, np.zeros(16, "i1"))
    m.Mul(m.Cast(sums, to=1), m.Mul(scale, np.linspace(0.01, 0.02, 16, dtype="f4")))
    session = open_session(m)
    session.run(None, m.feed)
    assert [each.check for each in state(session).partitions] == ["passed"]


def test_a_repair_holds_for_every_shape_after_eviction_and_without_the_check(tmp_path):
    m, options = cubes("rows"), {"allow_cpu": True, "cache_dir": tmp_path, "shape_buckets": "off"}
    session = open_session(m, max_shape_variants=2, verify="first", **options)
    assert_right(session, m, x=normal(2, 16))
    with pytest.warns(qnn_ep.QnnWarning, match="'cube' on the CPU") as caught:
        assert_right(session, m, x=normal(3, 16, scale=50))
    for rows in (2, 5, 6, 3):
        assert_right(session, m, x=normal(rows, 16))
        assert_right(session, m, x=normal(rows, 16, scale=50))
    with pytest.warns(qnn_ep.QnnWarning, match=re.escape(str(caught[0].message))):
        assert_right(open_session(m, verify="off", **options), m, x=normal(7, 16, scale=50))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "i8", "?"])
@pytest.mark.parametrize("size", [1, 15, 1000])
def test_a_reading_is_exact(dtype, size):
    def read(x):
        return _native.take_reading((ELEMENT_TYPES[x.dtype], x), b"")[:3]

    x = (normal(size, scale=20) + 100 * (np.dtype(dtype).kind == "u")).astype(dtype)
    assert read(x)[1:] == (x.min(), x.max())
    for odd, flag in ((np.nan, Flag.NO_NUMBER), (-np.inf, Flag.MINUS_INFINITY)):
        if x.dtype.kind == "f":
            flags, *ends = read(np.insert(x, size // 2, odd))
            assert (flags & ~7, ends) == (flag, [x.min(), x.max()])


def test_a_tensor_that_is_right_beyond_half_precision_earns_no_slack():
    m = Model()
    m.Mul(m.input(np.abs(normal(64)), "x"), 1000.0)  # HTP's half precision goes on to 131,008.
    session, counts = open_session(m), []
    for scale in (30, 27, 33):
        assert_right(session, m, x=m.feed["x"] * scale)
        counts.append(state(session).checks)
    assert counts == [1, 1, 2]
