import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, check_declined, normal, qnn_ops, single

sizes = st.sampled_from([1, 2, 5, 33, 64])
flags = st.integers(0, 1)


@given(st.data(), sizes, sizes, sizes, st.lists(st.integers(1, 3), max_size=4))
def test_matmul(backend, data, rows, inner, columns, batch):
    def operand(matrix, seed):
        own = [data.draw(st.sampled_from([n, n, 1])) for n in batch]
        shape = [*own[data.draw(st.integers(0, len(own))) :], *matrix]
        return normal(*data.draw(st.sampled_from([shape] * 5 + [[inner]])), seed=seed)

    m, constant = Model(), data.draw(st.sampled_from([None, 0, 1]))
    operands = operand([rows, inner], 0), operand([inner, columns], 1)
    m.MatMul(*(x if i == constant else m.input(x) for i, x in enumerate(operands)))
    check(m, backend_type=backend)


@given(st.data(), sizes, sizes, sizes, flags, flags, st.integers(1, 3))
def test_gemm(backend, data, rows, inner, columns, flip_x, flip_w, fed):
    x, w = normal(rows, inner), normal(inner, columns, seed=1)
    shape = data.draw(
        st.sampled_from([None, (), (columns,), (1, columns), (rows, 1), (rows, columns)])
    )
    alpha, beta = (data.draw(st.sampled_from([1.0, 1.0, 0.0, 0.25, -3.0])) for _ in range(2))
    operands = x.T if flip_x else x, w.T if flip_w else w, None if shape is None else normal(*shape)
    model = single(
        "Gemm", *operands, inputs=fed, alpha=alpha, beta=beta, transA=flip_x, transB=flip_w
    )
    check(model, backend_type=backend)


def test_gemm_alpha_beta(backend):
    model = single("Gemm", normal(4, 16), normal(8, 16), normal(8), alpha=0.5, beta=2.0, transB=1)
    assert set(qnn_ops(check(model, backend_type=backend))) <= {"FullyConnected", "Cast", "Reshape"}


@given(flags, flags, flags, flags, st.sampled_from([1.0, 0.125, 2.0]), st.integers(1, 2))
def test_fused_matmul(backend, flip_x, flip_y, rotate_x, rotate_y, alpha, fed):
    def stored(x, flip, rotate):
        x = x.swapaxes(-1, -2) if flip else x
        return np.moveaxis(x, -2, 0) if rotate else x

    x, y = (
        stored(normal(2, 3, 4, 5), flip_x, rotate_x),
        stored(normal(2, 3, 5, 6), flip_y, rotate_y),
    )
    attributes = {
        "transA": flip_x,
        "transB": flip_y,
        "transBatchA": rotate_x,
        "transBatchB": rotate_y,
    }
    model = single(
        "FusedMatMul", x, y, inputs=fed, domain="com.microsoft", alpha=alpha, **attributes
    )
    check(model, backend_type=backend)


def test_integer_products_are_declined():
    x = np.arange(6, dtype=np.int32).reshape(2, 3) * 1001
    check_declined(single("MatMul", x, x.T), "only float")
