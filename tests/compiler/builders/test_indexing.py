import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, check_declined, normal, single
from support.draw import any_axis, generators, operands, shapes, values

dtypes = st.sampled_from(["f4", "i4", "?", "i8", "f2", "u1"])
reductions = st.sampled_from(["none", "add", "mul", "max", "min"])


def from_either_end(rng, indices, sizes):
    return np.asarray(indices - sizes * rng.integers(0, 2, np.shape(indices)))


@given(dtype=dtypes, shape=shapes(1, 6), picks=shapes(0, 3), rng=generators)
def test_gather(backend, dtype, shape, picks, rng):
    axis = any_axis(rng, len(shape))
    indices = rng.integers(-shape[axis], shape[axis], [min(size, 5) for size in picks])
    m = Model()
    m.Gather(*operands(rng, m, values(rng, shape, dtype), indices), axis=axis)
    check(m, backend_type=backend)


def element_indices(rng, shape, axis):
    """All different along the axis, and no larger than the data."""
    indices = rng.random(shape).argsort(axis)[tuple(slice(rng.integers(1, n + 2)) for n in shape)]
    return from_either_end(rng, indices, shape[axis])


@given(dtype=dtypes, shape=shapes(1), rng=generators)
def test_gather_elements(backend, dtype, shape, rng):
    axis = any_axis(rng, len(shape))
    indices = element_indices(rng, shape, axis).repeat(rng.integers(1, 3), axis)
    m = Model()
    m.GatherElements(*operands(rng, m, values(rng, shape, dtype), indices), axis=axis)
    check(m, backend_type=backend)


@given(dtype=dtypes, shape=shapes(1, 6), picks=shapes(0, 2), rng=generators)
def test_gather_nd(backend, dtype, shape, picks, rng):
    batch = int(rng.integers(len(shape)))
    sizes = np.array(shape[batch : rng.integers(batch, len(shape)) + 1])
    indices = rng.integers(-sizes, sizes, (*shape[:batch], *picks, len(sizes)))
    m = Model()
    m.GatherND(*operands(rng, m, values(rng, shape, dtype), indices), batch_dims=batch)
    check(m, backend_type=backend)


def scattered(rng, dtype, reduction, *shapes):
    dtype = dtype if reduction == "none" or dtype in ("i4", "i8") else "f4"
    bits = {"add": 28, "mul": 10}.get(reduction, 31)
    return [values(rng, shape, dtype, bits) for shape in shapes]


@given(dtype=dtypes, shape=shapes(1, 6), reduction=reductions, rng=generators)
def test_scatter_elements(backend, dtype, shape, reduction, rng):
    shape = tuple(min(size, 3) for size in shape) if reduction in ("max", "min") else shape
    axis = any_axis(rng, len(shape))
    indices = element_indices(rng, shape, axis).repeat(1 + (reduction != "none"), axis)
    x, updates = scattered(rng, dtype, reduction, shape, indices.shape)
    m = Model()
    m.ScatterElements(*operands(rng, m, x, indices, updates), axis=axis, reduction=reduction)
    check(m, backend_type=backend)


@given(dtype=dtypes, shape=shapes(1, 6), reduction=reductions, rng=generators)
def test_scatter_nd(backend, dtype, shape, reduction, rng):
    sizes = np.array(shape[: rng.integers(1, len(shape) + 1)])
    places = rng.permutation(sizes.prod())[:5].repeat(1 + (reduction != "none"))
    indices = from_either_end(rng, np.stack(np.unravel_index(places, sizes), -1), sizes)
    x, updates = scattered(rng, dtype, reduction, shape, places.shape + shape[len(sizes) :])
    m = Model()
    m.ScatterND(*operands(rng, m, x, indices, updates), reduction=reduction)
    check(m, backend_type=backend)


def test_scatter_into_a_long_axis(backend):
    indices = np.array([[69999, 3, -2000], [40000, 65536, 0]])
    model = single("ScatterElements", normal(2, 70000), indices, normal(2, 3), inputs=3, axis=1)
    check(model, backend_type=backend)


def test_large_scatter_by_maximum_is_declined():
    indices = np.arange(3000)
    model = single("ScatterElements", normal(3000), indices, normal(3000, seed=1), reduction="max")
    check_declined(model, "too large")


@given(shape=shapes(2, 5), mode=st.sampled_from(["linear", "circular"]), rng=generators)
def test_tensor_scatter(backend, shape, mode, rng):
    axis = int(rng.integers(1, len(shape)))
    length = rng.integers(1, shape[axis] + 1)
    update = values(rng, (*shape[:axis], length, *shape[axis + 1 :]))
    starts = rng.integers(0, shape[axis] - length + 1 if mode == "linear" else 99, shape[0])
    m = Model(opset=24)
    m.TensorScatter(*operands(rng, m, values(rng, shape), update, starts), axis=axis, mode=mode)
    check(m, backend_type=backend)


@given(shape=shapes(1, 5), depth=st.integers(1, 6), rng=generators)
def test_one_hot(backend, shape, depth, rng):
    indices = rng.integers(-depth - 1, depth + 2, shape)
    m = Model()
    names = operands(rng, m, indices, values(rng, 2, rng.choice(["f4", "i8"])))
    m.OneHot(names[0], depth, names[1], axis=any_axis(rng, len(shape) + 1))
    check(m, backend_type=backend)


@given(dtype=st.sampled_from(["f4", "i8", "?"]), shape=shapes(2, 6), rng=generators)
def test_trilu(backend, dtype, shape, rng):
    m = Model()
    names = operands(rng, m, values(rng, shape, dtype), np.array(rng.integers(-4, 5)))
    m.Trilu(*names, upper=int(rng.integers(2)))
    check(m, backend_type=backend)


@given(shape=shapes(2, 5), time=st.integers(0, 1), rng=generators)
def test_reverse_sequence(backend, shape, time, rng):
    lengths = rng.integers(1, shape[time] + 1, shape[1 - time])
    m = Model()
    names = operands(rng, m, values(rng, shape), lengths)
    m.ReverseSequence(*names, time_axis=time, batch_axis=1 - time)
    check(m, backend_type=backend)


@pytest.mark.parametrize("axis", [{}, {"axis": -1}])
def test_compress(backend, axis):
    check(single("Compress", normal(2, 4), [True, False, True], **axis), backend_type=backend)


@pytest.mark.parametrize("shape", [(5,), (3, 5)])
def test_array_feature_extractor(backend, shape):
    model = single("ArrayFeatureExtractor", normal(*shape), [4, 0], inputs=2, domain="ai.onnx.ml")
    check(model, backend_type=backend)


def test_gathernd_bool_mask(backend):
    rng = np.random.default_rng(0)
    coordinates = np.moveaxis(np.indices((2, 12)), 0, -1).reshape(2, 1, 1, 12, 2)
    m = Model()
    mask = m.GatherND(m.Cast(m.input(rng.integers(0, 2, (2, 12))), to=9), coordinates)
    m.Where(mask, m.input(normal(2, 3, 12, 12)), -8.0)
    check(m, backend_type=backend)
