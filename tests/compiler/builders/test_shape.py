import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from support import Model, check, check_declined, normal, qnn_ops, single
from support.draw import any_axis, broadcastable, generators, shapes, values

dtypes = st.sampled_from(["f4", "i4", "?", "i8", "f2", "u1"])


@given(dtype=dtypes, shape=shapes(1, 8), rng=generators)
def test_transpose(backend, dtype, shape, rng):
    perm = rng.permutation(len(shape)).tolist()
    check(single("Transpose", values(rng, shape, dtype), perm=perm), backend_type=backend)


@given(dtype=dtypes, shape=shapes(1), rng=generators)
def test_slice(backend, dtype, shape, rng):
    axes = rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)]
    steps = rng.choice([1, 1, 2, -1, -2, 3], len(axes))
    starts = rng.choice([0, 0, 1, -2, -99], len(axes))
    ends = rng.choice([2**63 - 1, 99, 99, 2, -1], len(axes))
    starts, ends = np.where(steps > 0, starts, ~starts), np.where(steps > 0, ends, ~ends)
    model = single("Slice", values(rng, shape, dtype), starts, ends, axes - len(shape), steps)
    check(model, backend_type=backend)


@pytest.mark.parametrize(("start", "end"), [(-9, -9), (9, -9), (2, 2), (-9, 0)])
def test_backward_slice_beyond_the_ends(start, end):
    check(single("Slice", normal(5), [start], [end], [0], [-1]))


@given(dtype=dtypes, shape=shapes(1), rng=generators)
def test_split_and_concat(backend, dtype, shape, rng):
    axis = any_axis(rng, len(shape))
    sizes = rng.multinomial(shape[axis], [1 / 3] * 3)
    m = Model()
    parts = m.Split(m.input(values(rng, shape, dtype)), sizes, axis=axis, outputs=3)
    m.output(*parts, m.Concat(*parts[::-1], values(rng, shape, dtype), parts[0], axis=axis))
    check(m, backend_type=backend)


@given(dtype=dtypes, shape=shapes(1), rng=generators)
def test_expand_and_tile(backend, dtype, shape, rng):
    x = values(rng, broadcastable(rng, shape), dtype)
    m = Model()
    name = m.input(x)
    m.Expand(name, shape)
    if x.ndim and dtype != "f2":
        m.Tile(name, rng.integers(1, 3, x.ndim))
    check(m, backend_type=backend)


@given(dtype=dtypes, shape=shapes(1, 6, min_size=0), rng=generators)
def test_reshaping_operators(backend, dtype, shape, rng):
    m = Model()
    x, axis = m.input(values(rng, shape, dtype)), any_axis(rng, len(shape) + 1)
    wider = m.Unsqueeze(x, [axis])
    m.output(wider, m.Squeeze(wider, [axis]), m.Squeeze(x), m.Flatten(wider, axis=axis))
    m.output(m.Reshape(x, shape[::-1], allowzero=1), m.Shape(x, start=axis), m.Size(x))
    check(m, backend_type=backend)


@given(dtype=st.sampled_from(["f4", "u1"]), block=st.integers(1, 4), rng=generators)
def test_blocks_between_depth_and_space(backend, dtype, block, rng):
    batch, channels, height, width = rng.integers(1, 5, 4)
    x = values(rng, (batch, channels * block**2, height, width), dtype)
    m, mode = Model(opset=28), str(rng.choice(["DCR", "CRD"]))
    image = m.DepthToSpace(m.input(x), blocksize=block, mode=mode)
    m.output(image, m.SpaceToDepth(image, blocksize=block, mode=mode))
    check(m, backend_type=backend)


@given(shape=shapes(1, 4), rng=generators)
def test_center_crop_pad(backend, shape, rng):
    axes = rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist()
    model = single("CenterCropPad", values(rng, shape), rng.integers(1, 8, len(axes)), axes=axes)
    check(model, backend_type=backend)


def test_operators_of_early_opsets(backend):
    m = Model(opset=9)
    x = m.Unsqueeze(m.input(normal(4, 6)), axes=[0, 3])
    x = m.Slice(m.Squeeze(x, axes=[3]), starts=[1], ends=[-1], axes=[1])
    m.Split(m.Dropout(x), split=[2, 4], axis=2, outputs=2)
    check(m, backend_type=backend)


def test_uneven_split(backend):
    check(single("Split", normal(7), num_outputs=3, outputs=3), backend_type=backend)


def test_dropout(backend):
    check(single("Dropout", normal(5), 0.5, False, outputs=2), backend_type=backend)
    training = single("Dropout", np.zeros(5, "f4"), 0.5, True)
    check_declined(training, "random numbers", backend_type=backend)


def test_shape_arithmetic_folds():
    m = Model()
    x = m.input(normal(3, 4))
    rows = m.Div(m.Mul(m.Gather(m.Shape(x), 0), 2**40), 2**40)
    steps = m.Cast(m.Unsqueeze(m.Range(0, rows, 1), [1]), to=1)
    ones = m.ConstantOfShape(m.Shape(x), value=numpy_helper.from_array(np.ones(1, "f4")))
    m.Add(x, m.Add(m.Mul(steps, ones), m.EyeLike(x, k=1)))
    assert qnn_ops(check(m)) == ["ElementWiseAdd"]


@pytest.mark.parametrize("condition", [True, False])
def test_if_between_constants(backend, condition):
    def branch(seed):
        constant = helper.make_node(
            "Constant", [], ["y"], value=numpy_helper.from_array(normal(3, seed=seed))
        )
        return helper.make_graph(
            [constant], "branch", [], [helper.make_tensor_value_info("y", 1, [3])]
        )

    model = single("If", np.array(condition), then_branch=branch(0), else_branch=branch(1))
    check(model, backend_type=backend)


def test_results_of_no_fixed_size_or_value_are_declined():
    check_declined(single("NonZero", normal(4) > 0), "depends on the data")
    check_declined(single("RandomNormalLike", normal(4), seed=1.0), "seed")


def test_expand_int64(backend):
    m = Model()
    positions = m.Expand(m.input(np.array([[0, 5, 70001, -(2**30) - 1]])), [3, 4])
    m.Add(positions, np.arange(3)[:, None])
    check(m, backend_type=backend)


def test_window_partition_rank6(backend):
    m = Model()
    tiles = m.Reshape(m.input(normal(2, 8, 12, 16)), [2, 2, 4, 3, 4, 16])
    windows = m.Reshape(m.Transpose(tiles, perm=[0, 1, 3, 2, 4, 5]), [-1, 16, 16])
    m.MatMul(windows, normal(16, 16, scale=0.25))
    assert qnn_ops(check(m, backend_type=backend)).count("Transpose") == 1
