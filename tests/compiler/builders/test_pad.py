import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, check_declined, normal, single

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 8]), min_size=1, max_size=6)
modes = st.sampled_from(["constant", "reflect", "edge", "wrap"])


@given(st.data(), shapes, modes, st.sampled_from(["f4", "f4", "f4", "i4", "i8", "u1", "?"]))
def test_pad(backend, data, shape, mode, dtype):
    x = normal(*shape) if dtype == "f4" else (abs(normal(*shape)) * 9).astype("i4").astype(dtype)
    axes = data.draw(
        st.lists(st.sampled_from(range(len(shape))), min_size=1, max_size=3, unique=True)
    )
    most = [shape[axis] - 1 if mode == "reflect" else 9 for axis in axes]
    pads = [data.draw(st.integers(0, n)) for n in most * 2]
    m = Model()
    value = np.asarray(3, dtype)
    value = data.draw(st.sampled_from([lambda: None, lambda: value, lambda: m.input(value)]))()
    m.Pad(m.input(x), pads, value, [axis - len(shape) for axis in axes], mode=mode)
    check(m, backend_type=backend)


@given(modes, st.lists(st.integers(-2, 2), min_size=4, max_size=4))
def test_negative_pads_crop(backend, mode, pads):
    check(single("Pad", normal(7, 8), pads, mode=mode), backend_type=backend)


def test_pads_as_attributes(backend):
    check(single("Pad", normal(2, 3), opset=10, pads=[1, 0, 0, 2], value=1.5), backend_type=backend)


def test_pads_that_come_at_run_time_are_declined():
    check_declined(
        single("Pad", normal(3), np.array([1, 2]), inputs=2), "'pads' must be a constant"
    )
