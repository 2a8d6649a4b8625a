"""Logarithms and roots of sums of squares, at magnitudes whose squares half precision lacks."""

import numpy as np
import pytest
from support import Model, check, normal, qnn_ops
from support.checks import assert_outputs, open_session, reference

from qnn_ep.compiler.registry import builder, remove_builder

WIDTH, BINS, BANDS = 128, 65, 16
TURNS = 2 * np.pi * np.outer(np.arange(BINS), np.arange(WIDTH)) / WIDTH
COS, SIN = ((f(TURNS) * np.hanning(WIDTH)).astype("f") for f in (np.cos, np.sin))
BANK = (
    np.maximum(0, 1 - abs(np.arange(BINS)[:, None] / 4 - np.arange(BANDS) - 0.5)).astype("f") / 90
)


def check_levels(m, signal, levels, atol=None, **options):
    session = open_session(m, **options)
    for level in levels:
        feed = {"x0": np.float32(level) * signal}
        assert_outputs(session, feed, reference(m, feed), atol=atol)
    return session


def by_convs(m, x):
    parts = (m.Conv(m.Unsqueeze(x, [1]), w[:, None], strides=[64]) for w in (COS, SIN))
    return m.Add(*(m.Pow(m.Transpose(part, perm=[0, 2, 1]), 2.0) for part in parts))


def by_one_conv(m, x):
    padded = m.Pad(m.Unsqueeze(x, [1]), [0, 0, 64, 0, 0, 64], mode="reflect")
    both = m.Conv(padded, np.vstack([COS, SIN])[:, None], np.zeros(2 * BINS, "f"), strides=[64])
    re, im = m.Split(both, axis=1, num_outputs=2, outputs=2)
    return m.Transpose(m.Sum(m.Mul(re, re), m.Mul(im, im)), perm=[0, 2, 1])


def by_stft(m, x):
    parts = m.STFT(m.Unsqueeze(x, [2]), 64, np.hanning(WIDTH).astype("f"))
    size = m.Sqrt(m.ReduceSum(m.Mul(parts, parts), [3], keepdims=0))
    return m.Reshape(m.Mul(size, size), m.Shape(size))


def by_frames(m, x):
    frames = m.Reshape(m.Mul(32768.0, x), [0, -1, WIDTH])
    frames = m.Sub(frames, m.ReduceMean(frames, [2]))
    parts = m.Concat(*(m.Unsqueeze(m.MatMul(frames, w.T.copy()), [3]) for w in (COS, SIN)), axis=3)
    return m.Div(m.ReduceSumSquare(parts, [3], keepdims=0), float(WIDTH))


ENDS = {
    "clip": lambda m, p: m.Clip(m.MatMul(p, BANK), 1e-10, np.inf),
    "add": lambda m, p: m.Add(1e-6, m.MatMul(BANK.T.copy(), m.Transpose(p, perm=[0, 2, 1]))),
    "max": lambda m, p: m.Flatten(
        m.Max(m.Conv(m.Transpose(p, perm=[0, 2, 1]), BANK.T[..., None].copy()), 1e-20)
    ),
    "magnitude": lambda m, p: m.Clip(m.MatMul(m.Sqrt(m.Add(p, 1e-9)), BANK), 1e-5),
}
SOUND = np.clip(normal(2, 1024, scale=0.3), -1, 1)
SOUND[1, 384:] = 0


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("power", [by_convs, by_one_conv, by_stft, by_frames])
def test_log_spectrogram(power, end):
    m = Model()
    m.Log(ENDS[end](m, power(m, m.input(SOUND))))
    check_levels(m, SOUND, [0, 1, 1e-3, 32767], atol=0.04)


def test_log_spectrogram_of_any_length():
    m = Model()
    m.Log(ENDS["clip"](m, by_convs(m, m.input(SOUND, shape=[2, "samples"]))))
    session = open_session(m)
    for length, level in [(1024, 1), (700, 1e-3), (900, 32767), (650, 32767), (800, 0)]:
        feed = {"x0": SOUND[:, :length] * np.float32(level)}
        assert_outputs(session, feed, reference(m, feed), atol=0.04)


def test_compressed_spectrogram():
    m = Model()
    m.Pow(by_convs(m, m.input(SOUND)), 0.25)
    check_levels(m, SOUND, [1, 1e-3, 32767])


def test_a_user_builder_for_a_member_still_overrides():
    m, called = Model(), []
    m.Log(ENDS["clip"](m, by_convs(m, m.input(SOUND[:1]))))

    @builder("Pow")
    def square(b, x, y):
        called.append(x)
        return b.onnx.Mul(x, x)

    try:
        check(m, atol=0.04)
    finally:
        remove_builder(square)
    assert len(called) == 2


def test_a_power_that_is_an_output_too():
    m = Model()
    power = m.MatMul(by_convs(m, m.input(SOUND)), BANK)
    check(m.output(power, m.Log(m.Add(power, 1.0))))


@pytest.mark.parametrize(
    "root",
    [
        lambda m, x: m.Sqrt(m.Add(m.Pow(x, 2.0), m.Pow(m.Slice(x, [0], [1], [0]), 2.0))),
        lambda m, x: m.Pow(m.ReduceMean(m.Mul(x, x), [1]), 0.3),
        lambda m, x: m.Div(x, m.Sqrt(m.Add(m.ReduceSum(m.Mul(x, x), [1]), 1e-9))),
        lambda m, x: m.Mul(
            m.Unsqueeze(m.Pow(m.Max(1e-12, m.ReduceSumSquare(x, [1], keepdims=0)), -0.5), [1]), x
        ),
        lambda m, x: m.Sqrt(m.AveragePool(m.Unsqueeze(m.Mul(x, x), [1]), kernel_shape=[16])),
    ],
)
def test_roots(backend, root):
    m = Model()
    root(m, m.input(normal(4, 256)))
    check_levels(m, normal(4, 256), [1, 1e-4, 1e4], backend_type=backend)


AVERAGES = [
    lambda m, x: m.ReduceMean(x, [1]),
    lambda m, x: m.Unsqueeze(m.Mul(1 / 256, m.ReduceSum(x, [-1], keepdims=0)), [1]),
    lambda m, x: m.Div(m.ReduceSum(x, [1]), m.Cast(m.Gather(m.Shape(x), 1), to=1)),
]


def flax_norm(m, x, average):
    mean = average(m, x)
    variance = m.Max(0.0, m.Sub(average(m, m.Mul(x, x)), m.Pow(mean, 2.0)))
    inverse = m.Reciprocal(m.Sqrt(m.Add(m.Expand(variance, [4, 1]), 1e-6)))
    return m.Mul(m.Sub(x, mean), m.Mul(inverse, 1.5))


@pytest.mark.parametrize("average", AVERAGES)
def test_variance_as_a_difference(average):
    m, values = Model(), normal(4, 256) + 4
    flax_norm(m, m.input(values), average)
    check_levels(m, values, [1, 0, 1e-3, 30, 3000])


@pytest.mark.parametrize("average", AVERAGES[::2])
def test_variance_along_a_padded_axis(average):
    m, values = Model(), normal(4, 256) + 4
    flax_norm(m, m.input(values, shape=[4, "length"]), average)
    session = open_session(m)
    for length, level in [(256, 1), (200, 1), (150, 30), (170, 1e-3), (140, 1000)]:
        feed = {"x0": values[:, :length] * np.float32(level)}
        assert_outputs(session, feed, reference(m, feed))


@pytest.mark.parametrize(
    "mean",
    [
        lambda m, x: m.Mul(m.ReduceMean(x, [1]), 0.5),
        lambda m, x: m.Reshape(m.ReduceMean(x, [0]), [8, 1]),
        lambda m, x: m.ReduceMean(m.Tanh(x), [1]),
    ],
)
def test_other_differences_keep_their_meaning(mean):
    m = Model()
    x = m.input(normal(8, 8) + 0.5)
    m.Sqrt(m.Add(m.Sub(m.ReduceMean(m.Mul(x, x), [1]), m.Pow(mean(m, x), 2.0)), 2.0))
    check(m)


def test_signed_weights_make_no_power():
    m = Model()
    x = m.input(normal(4, 16))
    m.Log(m.Max(m.MatMul(m.Mul(x, x), normal(16, 8)), 1.0))
    assert "ReduceMax" not in qnn_ops(check(m))
