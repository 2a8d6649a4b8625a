import ml_dtypes
import numpy as np
import pytest
from support import check, normal, open_session, reference
from support.optimizations import FLOAT, U8, U16, Net, cycles

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.saver.replay import replay

K, N = 512, 1024
rng = np.random.default_rng


def packed(steps, bits):
    shifts = np.arange(0, 8, bits)
    fields = steps.reshape(*steps.shape[:-1], -1, shifts.size) << shifts
    return fields.sum(-1).astype("u1")


def nbits(kind=FLOAT, rows=1, bits=4, block=32, zeros=False, bias=False):
    m, blocks = Net(kind), (N, K // block)
    steps = rng(0).integers(0, 1 << bits, (*blocks, block))
    scales = (rng(1).uniform(-1, 1, blocks) * 0.2 / (1 << bits)).astype("f4")
    zero_points = packed(rng(2).integers(0, 1 << bits, blocks), bits) if zeros else None
    operands = packed(steps, bits), scales, zero_points, None, normal(N) if bias else None
    sizes = {"K": K, "N": N, "bits": bits, "block_size": block}
    m.held(m.MatMulNBits(m.fed(1, rows, K), *operands, domain="com.microsoft", **sizes))
    return m


def qdq(form, kind=U16, rows=1):
    m, steps = Net(kind), rng(0).integers(-8, 8, (K, N)).astype(ml_dtypes.int4)
    by_channel = rng(1).uniform(0.005, 0.01, N).astype("f4")
    if form == "channels":
        w = m.DequantizeLinear(steps, by_channel, axis=1)
    else:
        multiples = rng(2).integers(1, 17, (K // 32, N)).astype("f4")
        multiples *= 1 if form == "lpbq" else rng(3).uniform(0.9, 1, multiples.shape).astype("f4")
        w = m.DequantizeLinear(steps, multiples * by_channel / 10, axis=0, block_size=32)
    m.held(m.Gemm(m.fed(rows, K), w, normal(N, scale=0.3)))
    return m


def size_of(session):
    variants = (v for node in provider_of(session).nodes for v in node.variants)
    return sum(len(variant.executable.read_binary()) for variant in variants)


def bits_and_db(model, **options):
    """The size leaves out what any graph takes."""
    session = open_session(model, **options)
    db = sqnr(reference(model)[0], session.run(None, model.feed)[0])
    return 8 * (size_of(session) - 60_000) / (K * N), db


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("block", "zeros", "bias"), [(16, 1, 0), (32, 0, 1), (64, 1, 1)])
@pytest.mark.parametrize("kind", [FLOAT, U16])
def test_matmul_nbits(kind, bits, block, zeros, bias):
    size, db = bits_and_db(nbits(kind, 1, bits, block, zeros, bias))
    assert size < bits + 3
    assert db > 55


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("kind", [FLOAT, U8, U16])
@pytest.mark.parametrize("form", ["channels", "lpbq", "blocks"])
def test_qdq(form, kind, rows):
    size, db = bits_and_db(qdq(form, kind, rows))
    assert size < 6
    assert db > (30 if kind == U8 else 55)


@pytest.mark.parametrize("form", ["channels", "lpbq"])
def test_they_cost_fewer_cycles(form):
    options = {"soc_model": 52, "profiling_level": "basic"}
    small, wide = (
        cycles(open_session(qdq(form), rewrites=names, **options))
        for names in ("all", "-low_bit_weights")
    )
    assert small < wide


def test_a_convolution_keeps_4_bits():
    m, steps = Net(U16), rng(0).integers(-8, 8, (N // 4, K // 2, 2, 4)).astype(ml_dtypes.int4)
    w = m.DequantizeLinear(steps, rng(1).uniform(0.002, 0.005, N // 4).astype("f4"), axis=0)
    m.held(m.Conv(m.fed(1, K // 2, 6, 7), w, normal(N // 4)))
    size, db = bits_and_db(m)
    assert size < 6
    assert db > 55


def test_many_rows_stay_small_only_on_request():
    model = nbits(rows=128)
    assert bits_and_db(model)[0] > 15
    assert [trap.kind for trap in qnn_ep.explain(model.bytes()).traps] == ["expanded_weights"]
    size, db = bits_and_db(model, low_bit_weights="smallest")
    assert size < 6
    assert db > 55
    assert not qnn_ep.explain(model.bytes(), low_bit_weights="smallest").traps


def test_blocks_that_the_chip_lacks_are_expanded():
    size, db = bits_and_db(nbits(block=128))
    assert size > 15
    assert db > 55


def test_scales_are_rounded_only_on_request():
    model = qdq("blocks", rows=128)
    assert bits_and_db(model)[1] > 55
    size, db = bits_and_db(model, enable_block_quant_weight_optimization=1)
    assert size < 6
    assert 15 < db < 55


@pytest.mark.parametrize("model", [nbits(), qdq("lpbq"), qdq("channels")])
def test_a_recording_replays(model, tmp_path):
    session = open_session(model, saver_dir=tmp_path / "dump")
    session.run(None, model.feed)
    del session
    assert replay(tmp_path / "dump").ok


@pytest.mark.parametrize(("bits", "zeros"), [(2, 0), (4, 0), (4, 1), (8, 1)])
def test_an_embedding_table_stays_packed(bits, zeros):
    m, words, width = Net(), 8192, 256
    steps, blocks = rng(0).integers(0, 1 << bits, (words, width)), (words, width // 32)
    scales = rng(1).uniform(-0.1, 0.1, blocks).astype("f4")
    zero_points = packed(rng(2).integers(0, 1 << bits, blocks), bits) if zeros else None
    tokens = m.input(np.array([[0, 5, words - 1], [77, -2, 4097]]))
    sizes = {"bits": bits, "block_size": 32}
    m.GatherBlockQuantized(
        packed(steps, bits), tokens, scales, zero_points, domain="com.microsoft", **sizes
    )
    assert 8 * size_of(check(m)) / steps.size < bits + 3
