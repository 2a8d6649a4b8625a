"""Hypothesis strategies for shapes and arrays.

Elements come from a drawn seed, so that examples spend their variety on shapes and attributes.
"""

import numpy as np
from hypothesis import strategies as st

NARROW = ["i1", "u1", "i2", "u2"]
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def shapes(min_rank=0, max_rank=7, min_size=1):
    """Of at most a few thousand elements. Each rank is as likely as the others."""

    def of_rank(rank):
        sizes = [2, 3, 1] + [5] * (rank < 6) + [9] * (rank < 4) + [37] * (rank < 3)
        return st.tuples(*[st.sampled_from(sizes + [0] * (min_size == 0))] * rank)

    return st.sampled_from(range(min_rank, max_rank + 1)).flatmap(of_rank)


def broadcastable(rng, shape):
    """A shape that broadcasts to `shape`."""
    sizes = [1 if rng.random() < 0.4 else size for size in shape]
    return tuple(sizes[rng.integers(len(sizes) + 1) if rng.random() < 0.3 else 0 :])


def values(rng, shape, dtype="f4", bits=31):
    """Floats that half precision holds, or integers of every size up to `bits`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape) * 2, "f2").astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    bits = min(bits, 8 * dtype.itemsize - (dtype.kind == "i"))
    sizes = rng.integers(0, 2 ** rng.integers(1, bits + 1, shape), shape)
    return np.asarray(sizes * (rng.choice([-1, 1], shape) if dtype.kind == "i" else 1), dtype)


def any_axis(rng, rank):
    return int(rng.integers(-rank, rank))


def operands(rng, model, *arrays):
    """Makes one of them, at least, an input of the model, and the others constants."""
    fed = rng.integers(len(arrays))
    return [
        model.input(x) if i == fed or rng.random() < 0.5 else model.constant(x)
        for i, x in enumerate(arrays)
    ]
