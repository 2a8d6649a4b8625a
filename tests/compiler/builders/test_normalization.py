import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, normal, single

# The squares of the largest overflow half precision, and those of the smallest underflow it.
scales = st.sampled_from([1.0, 1.0, 0.003, 400.0])
fed = st.sampled_from([1, 1, 9])


def shapes(least=1, most=5):
    return st.lists(st.sampled_from([1, 2, 3, 4]), min_size=least - 1, max_size=most - 1).flatmap(
        lambda outer: st.sampled_from([1, 4, 7, 70]).map(lambda last: [*outer, last])
    )


def axis_of(data, shape):
    return data.draw(st.integers(-len(shape), len(shape) - 1))


@given(
    st.data(), shapes(most=6), st.sampled_from(["Softmax", "LogSoftmax"]), st.sampled_from([11, 13])
)
def test_softmax(backend, data, shape, op, opset):
    x = normal(*shape, scale=data.draw(st.sampled_from([1, 30])))
    # The difference from a row's largest score is rounded to half precision.
    atol = max(0.02, np.abs(x).max() * 2**-11) if op == "LogSoftmax" else 0.005
    check(single(op, x, opset=opset, axis=axis_of(data, shape)), backend_type=backend, atol=atol)


@given(st.data(), shapes(most=6), scales, fed, st.sampled_from([1, 3]))
def test_layer_norm(backend, data, shape, scale, fed, outputs):
    axis = axis_of(data, shape)
    sizes = data.draw(st.sampled_from([shape[axis:], shape[axis:], shape[-1:], shape]))
    bias = normal(*sizes, seed=2) if data.draw(st.booleans()) else None
    operands = normal(*shape, scale=scale), normal(*sizes, seed=1), bias
    model = single("LayerNormalization", *operands, inputs=fed, axis=axis, outputs=outputs)
    check(model, backend_type=backend)


@given(st.data(), shapes(), scales, fed, st.sampled_from(["RMS", "SimplifiedLayer"]))
def test_rms_norm(backend, data, shape, scale, fed, kind):
    axis = axis_of(data, shape)
    operands = normal(*shape, scale=scale), normal(*shape[axis:], seed=1)
    check(
        single(f"{kind}Normalization", *operands, inputs=fed, opset=23, axis=axis),
        backend_type=backend,
    )


@given(st.booleans(), st.booleans(), st.sampled_from([(2, 3, 40), (1, 3, 40), (3, 40)]), scales)
def test_skip_norms(backend, simplified, biased, skip_shape, scale):
    m = Model()
    x, skip = (
        m.input(normal(2, 3, 40, scale=scale)),
        m.input(normal(*skip_shape, seed=1, scale=scale)),
    )
    parameters = [normal(40)] if simplified else [normal(40), normal(40, seed=1)]
    op = f"Skip{'Simplified' * simplified}LayerNormalization"
    bias = normal(40, seed=2) if biased else None
    m.node(op, x, skip, *parameters, bias, domain="com.microsoft", outputs=["y", "", "", "sum"])
    check(m, backend_type=backend)


def test_embed_layer_norm(backend):
    m, ids = Model(), np.array([[3, 0, 9, 1], [2, 2, 5, 0]], np.int32)
    tables = normal(10, 16), normal(6, 16), normal(2, 16), normal(16), normal(16, seed=1)
    inputs = (
        m.input(ids),
        m.input(ids % 2),
        *tables,
        m.input(np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])),
    )
    m.EmbedLayerNormalization(*inputs, domain="com.microsoft", outputs=2)
    check(m, backend_type=backend)


@given(shapes(least=2), st.sampled_from([7, 9, 15]), fed)
def test_batch_norm(backend, shape, opset, fed):
    gain, bias, mean, spread = (normal(shape[1], seed=seed) for seed in range(4))
    operands = normal(*shape, seed=4), gain, bias, mean, abs(spread) + 0.01
    check(single("BatchNormalization", *operands, inputs=fed, opset=opset), backend_type=backend)


def test_batch_norm_in_training_mode(backend):
    operands = normal(3, 4, 5), *(abs(normal(4, seed=seed)) for seed in range(4))
    check(single("BatchNormalization", *operands, training_mode=1, outputs=3), backend_type=backend)


@given(shapes(least=3), scales, fed)
def test_instance_norm(backend, shape, scale, fed):
    shape = [*shape[:-1], shape[-1] + 1]
    operands = normal(*shape, scale=scale), normal(shape[1]), normal(shape[1], seed=1)
    check(single("InstanceNormalization", *operands, inputs=fed), backend_type=backend)


@given(
    shapes(most=3), st.integers(1, 3), st.sampled_from([2, 5, 32]), st.integers(1, 2), scales, fed
)
def test_group_norm(backend, sizes, groups, width, batch, scale, fed):
    channels = groups * width
    operands = (
        normal(batch, channels, *sizes, scale=scale),
        normal(channels),
        normal(channels, seed=1),
    )
    check(
        single("GroupNormalization", *operands, inputs=fed, num_groups=groups), backend_type=backend
    )


@given(st.data(), shapes(), st.integers(1, 2), scales)
def test_lp_normalization(backend, data, shape, p, scale):
    x = normal(*shape, scale=scale)
    x[..., 1:2] = 0
    check(single("LpNormalization", x, p=p, axis=axis_of(data, shape)), backend_type=backend)


@given(shapes(4, 4), st.sampled_from([1, 3, 5, 9]), st.sampled_from([0.5, 0.75, 1.0]), scales)
def test_lrn(backend, shape, size, beta, scale):
    x = normal(*shape, scale=scale).swapaxes(1, 3)
    check(single("LRN", x, size=size, alpha=0.02, beta=beta, bias=2.0), backend_type=backend)


@pytest.mark.parametrize("axes", [[0, 2, 3], [1], [2, 3]])
def test_mean_variance_norm(backend, axes):
    x = normal(2, 5, 3, 4, scale=300)
    check(single("MeanVarianceNormalization", x, axes=axes), backend_type=backend)
