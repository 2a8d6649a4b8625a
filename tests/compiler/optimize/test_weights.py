import numpy as np
from support import Model, check, normal, qnn_ops
from support.optimizations import check_optimization

IDS = np.array([[0, 5, -1, 1999, 77, -2000]])


def test_a_float_table_is_read_in_pieces():
    m = Model()
    m.Relu(m.Gather(normal(2048, 1) * normal(1, 4096), m.input(IDS)))
    check_optimization(m, "table_lookups", cheaper=True)


def test_a_16_bit_table_is_read_by_bytes_and_loses_nothing():
    table = np.random.default_rng(0).integers(0, 65536, (2000, 512), dtype="u2")
    table[5, :6] = 0, 255, 256, 65280, 65535, 21357
    m, scale, zero = Model(), 3e-5, np.uint16(21357)
    m.QuantizeLinear(m.Gather(m.DequantizeLinear(table, scale, zero), m.input(IDS)), scale, zero)
    assert qnn_ops(check(m)).count("Gather") == 2


def test_half_weights_change_no_result():
    m = Model()
    x = m.input(normal(8, 1024))
    y = m.Gemm(x, normal(1024, 1024, scale=0.03) / np.float32(3), normal(1024))
    m.output(y, m.Add(m.Pad(y, [0, 0, 0, 0]), x), m.Pad(y, [0, 1, 0, 0], 1.5), m.ArgMax(y, axis=1))
    on, off = check(m), check(m, rewrites="-half_weights")
    assert qnn_ops(on).count("Cast") > qnn_ops(off).count("Cast")
    for got, want in zip(on.run(None, m.feed), off.run(None, m.feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)
