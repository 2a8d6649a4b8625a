from support.optimizations import U8, Net, check_optimization


def attention(kind="float"):
    m = Net(kind)
    m.attention(m.fed(1, 32, 384), 32, 12, 32)
    return m


def test_a_quantized_graph_is_finalized_for_longer():
    check_optimization(attention(U8), "longer_finalize", cheaper=True)


def test_a_float_graph_is_not():
    check_optimization(attention(), "longer_finalize", fires=False)
