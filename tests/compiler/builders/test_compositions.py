"""Operators in combination, and on tensors large enough for the backend to cut into tiles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check
from support.draw import any_axis, broadcastable, generators, shapes, values

FLOAT, INT64, BOOL = 1, 7, 9


def random_chain(rng, shape, kind, length):
    """Every value is a small multiple of 1/4, so that half precision is exact at each step."""
    m, dtype = Model(), "f4" if kind == FLOAT else "i8"

    def numbers(size, largest=6):
        return np.asarray(rng.integers(-largest, largest + 1, size), dtype)

    def operand(largest=6):
        array = numbers(broadcastable(rng, shape) if rng.random() < 0.6 else (), largest)
        return m.input(array) if rng.random() < 0.3 else array

    def binary(op, y, other):
        return m.node(op, *[y, other][:: rng.choice([-1, 1])])

    def there_and_back(y):
        perm = rng.permutation(len(shape))
        y = m.Neg(m.Transpose(y, perm=perm.tolist()))
        return m.Transpose(y, perm=perm.argsort().tolist())

    def axis():
        return any_axis(rng, len(shape))

    def rolled(y, axis):
        return m.Concat(m.Slice(y, [1], [2**20], [axis]), m.Slice(y, [0], [1], [axis]), axis=axis)

    def picked(y, axis):
        indices = rng.integers(0, shape[axis], shape[axis])
        return m.Gather(y, m.input(indices) if rng.random() < 0.5 else indices, axis=axis)

    def reduced(y):
        op = str(rng.choice(["ReduceMax", "ReduceMin"]))
        return m.Sub(y, m.node(op, y, [axis()]))

    steps = [
        lambda y: binary(str(rng.choice(["Add", "Sub"])), y, operand()),
        lambda y: binary(str(rng.choice(["Add", "Sub"])), y, operand()),
        lambda y: binary("Mul", y, operand(2)),
        lambda y: binary(str(rng.choice(["Max", "Min"])), y, operand()),
        lambda y: m.Clip(y, *np.asarray([rng.integers(-9, 0), rng.integers(1, 9)], dtype)),
        lambda y: m.node(str(rng.choice(["Abs", "Neg", "Sign"])), y),
        lambda y: m.Where(binary(str(rng.choice(["Less", "Equal"])), y, operand()), operand(), y),
        lambda y: m.Mul(y, m.Cast(m.Not(m.Cast(operand(1), to=BOOL)), to=kind)),
        lambda y: m.Cast(m.Cast(y, to=FLOAT + INT64 - kind), to=kind),
        lambda y: m.Reshape(m.Neg(m.Reshape(y, [-1])), shape),
        lambda y: m.Slice(y, [-1], [-(2**20)], [axis()], [-1]),
        lambda y: rolled(y, axis()),
        lambda y: picked(y, axis()),
        there_and_back,
        reduced,
    ]
    if kind == FLOAT:
        steps += [m.Relu, m.Floor, lambda y: m.LeakyRelu(y, alpha=2.0)]
    y = m.input(numbers(shape, 9) / 4 if kind == FLOAT else numbers(shape, 9))
    for index in rng.integers(0, len(steps), length):
        y = steps[index](y)
    return m.output(y)


@pytest.mark.parametrize("kind", [FLOAT, INT64], ids=["float", "integer"])
@given(shape=shapes(1, 6), rng=generators)
def test_random_chain(backend, kind, shape, rng):
    check(random_chain(rng, shape, kind, 5), backend_type=backend)


LARGE = [(70001,), (3, 33000), (33000, 3), (2, 300, 130), (1, 24, 65, 66), (3, 9, 17, 10, 20)]


@pytest.mark.parametrize("kind", [FLOAT, INT64], ids=["float", "integer"])
@given(shape=st.sampled_from(LARGE), rng=generators)
def test_random_chain_on_large_tensors(kind, shape, rng):
    check(random_chain(rng, shape, kind, 2))


@pytest.mark.parametrize("shape", LARGE[1:5], ids=str)
def test_searches_and_sums_on_large_tensors(shape):
    rng, m = np.random.default_rng(0), Model()
    x = m.input(values(rng, shape))
    for axis in range(len(shape)):
        m.ArgMax(x, axis=axis)
        m.ReduceL1(x, [axis])
        m.GatherElements(x, m.input(rng.integers(0, shape[axis], shape)), axis=axis)
    check(m)
