"""Every op family in every activation type, against the CPU provider's unoptimised result."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import open_session, qnn_ops, reference
from support.qdq import TYPES, Quantized, check_steps
from support.qdq_cases import CASES
from support.qdq_graphs import Network

pytestmark = pytest.mark.slow

# These have no quantized form on HTP.
IN_FLOAT = {"cumulative_sum", "log_softmax", "reduce_l2"}
IN_FLOAT_WHEN_WIDE = {"lrn"}
SOMETIMES_IN_FLOAT = ("average_pool", "matmul_add")  # By the window, or the bounds of the product.
# HTP's 16-bit kernels are good to fewer than 16 bits. In steps, by the start of a case's name:
WIDE_STEPS = {
    # Computed in half precision, where one rounding of the largest value is 32 steps.
    ("log_softmax", "reduce_l2", "cumulative_sum"): 96,
    # From a short table of HTP's, between whose entries it interpolates.
    ("softmax", "sqrt", "gelu", "reciprocal"): 128,
    ("cos", "elu", "exp", "sigmoid", "sin", "tanh"): 16,
    # Sums of products, which lose their low byte: see `small_weights`.
    ("conv", "matmul", "gemm", "einsum", "div", "lrn", "resize_cubic", "average_pool"): 64,
    ("batch_norm",): 32,
    # Exact tables, of the approximations that floats get.
    ("erf", "softplus", "mish"): 16,
    # The factor between two scales has 15 bits.
    ("hard", "leakyrelu", "prelu", "square", "mul", "resize_linear", "mean", "sum"): 8,
    ("add", "sub"): 8,
}
SLACK = st.sampled_from([0, 0.3, 1])
OUTPUT_SLACK = st.sampled_from([0, 0.3, 1, -0.25])
SIZE = st.integers(2, 20)


def allowed_steps(name, dtype):
    if "8" in dtype:
        return 4 if name.startswith("resize_linear") else 2
    return next((steps for starts, steps in WIDE_STEPS.items() if name.startswith(starts)), 2)


def check_case(name, m, sizes, backend):
    m.finish(CASES[name](m, *sizes))
    if backend == "cpu":
        check_steps(m, 1, backend_type=backend)
        return
    ops = qnn_ops(check_steps(m, allowed_steps(name, m.dtype.name)))
    in_float = name in IN_FLOAT or (name in IN_FLOAT_WHEN_WIDE and m.dtype.itemsize == 2)
    if not name.startswith(SOMETIMES_IN_FLOAT):
        assert ("Dequantize" in ops) == in_float


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", CASES)
def test_case(name, dtype):
    check_case(name, Quantized(dtype), (4, 5, 6), "htp")


@pytest.mark.parametrize("name", CASES)
def test_case_on_the_cpu_backend(name, cpu_backend):
    """It computes in float32 whatever the type, so the cases share the types out."""
    dtype = TYPES[list(CASES).index(name) % len(TYPES)]
    # It cannot reshape the other types, which a tensor above rank 5 needs.
    check_case(name, Quantized("uint8" if "rank6" in name else dtype), (4, 5, 6), "cpu")


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=max(4, settings().max_examples // 8), phases=[Phase.generate])
@given(
    dtype=st.sampled_from(TYPES),
    seed=st.integers(0, 2**16),
    sizes=st.tuples(SIZE, SIZE, SIZE),
    slack=st.tuples(SLACK, SLACK),
    output_slack=st.tuples(OUTPUT_SLACK, OUTPUT_SLACK),
)
def test_shapes_and_encodings(name, dtype, seed, sizes, slack, output_slack):
    check_case(name, Quantized(dtype, seed, slack, output_slack), sizes, "htp")


@pytest.mark.parametrize(
    "types", [["uint8"], ["int8"], ["int16"], ["uint8", "uint16"]], ids="-".join
)
@pytest.mark.parametrize("seed", range(10))
def test_network(types, seed):
    m = Network(types, seed, depth=6)
    session = open_session(m)
    assert "Quantize" not in qnn_ops(session)
    for got, want in zip(session.run(None, m.feed), reference(m), strict=True):
        error, step = abs(got - want), abs(want).max() / (255 if "8" in types[0] else 65535)
        assert error.max() <= step * (8 if "8" in types[0] else 64)  # What `conv` may be off.
        assert error.mean() <= step * (2 if "8" in types[0] else 16)
