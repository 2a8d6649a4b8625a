"""A cache whose output is bound to its input gets its new rows, and is otherwise left alone."""

from functools import partial

import numpy as np
import onnxruntime as ort
import pytest
from support import Model, assert_outputs, normal, open_session, python_calls_during, reference

from qnn_ep.api import provider_of
from qnn_ep.ir.source.cpu import cpu_session

ROWS, HEADS, DEPTH = 300, 8, 64
WIDTH = HEADS * DEPTH
UNTOUCHED = np.float32(0.123456789)  # Half precision would round it.


def grouped(batch, is_static):
    m, caches = Model(), ["past0", "past1"]
    x = m.input(normal(batch, 1, WIDTH), "x", [batch, 1 if is_static else "tokens", WIDTH])
    new = [m.MatMul(x, normal(WIDTH, WIDTH, seed=seed, scale=0.03)) for seed in range(3)]
    past = [m.input(normal(batch, HEADS, ROWS, DEPTH), name) for name in caches]
    mask = m.input(np.ones((batch, ROWS), "i8"), "mask", [batch, ROWS if is_static else "total"])
    last = m.Cast(m.Sub(m.ReduceSum(mask, [1]), 1), to=6)
    total = m.Cast(m.Gather(m.Shape(mask), 1), to=6)
    m.GroupQueryAttention(
        *new, *past, last, total, num_heads=HEADS, kv_num_heads=HEADS, domain="com.microsoft",
        outputs=["y", "present0", "present1"],
    )  # fmt: skip

    def feed(position):
        ends = position + 1 - np.arange(batch)[:, None]  # The sequences differ in length.
        mask = np.arange(ROWS if is_static else position + 1) < ends
        return {"x": normal(batch, 1, WIDTH, seed=position), "mask": mask.astype("i8")}

    return m, feed


def scattered(op):
    m = Model(24)
    x, position = m.input(normal(1, HEADS, 1, DEPTH), "x"), m.input([0], "position")
    past, rows = m.input(normal(1, HEADS, ROWS, DEPTH), "past0"), m.Tanh(x)
    if op == "TensorScatter":
        m.TensorScatter(past, rows, position, outputs=["present0"])
    elif op == "ScatterElements":
        places = m.Expand(position, [1, HEADS, 1, DEPTH])
        m.ScatterElements(past, places, rows, axis=2, outputs=["present0"])
    else:
        heads = np.array([[[[0, head, 0]] for head in range(HEADS)]])
        m.ScatterND(past, m.Add(heads, m.Mul(position, [0, 0, 1])), rows, outputs=["present0"])
    m.output(m.MatMul(x, m.Transpose("present0", perm=[0, 1, 3, 2]), outputs=["y"]), "present0")
    return m, lambda at: {"x": normal(1, HEADS, 1, DEPTH, seed=at), "position": np.array([at])}


MODELS = {
    "attention": lambda: grouped(1, is_static=False),
    "attention, static": lambda: grouped(1, is_static=True),
    "attention, a batch": lambda: grouped(3, is_static=False),
    "attention, a static batch": lambda: grouped(3, is_static=True),
    **{op: lambda op=op: scattered(op) for op in ("ScatterElements", "ScatterND", "TensorScatter")},
}


class Bound:
    def __init__(self, session, m):
        names = [name for name in m.feed if name.startswith("past")]
        self.session = session
        self.caches = {name: np.full_like(m.feed[name], UNTOUCHED) for name in names}

    def prepared(self, feed):
        binding = self.session.io_binding()
        binding.bind_output("y")
        for name, array in (feed | self.caches).items():
            binding.bind_ortvalue_input(name, value := ort.OrtValue.ortvalue_from_numpy(array))
            if name in self.caches:
                binding.bind_ortvalue_output(name.replace("past", "present"), value)
        return binding

    def run(self, feed):
        self.session.run_with_iobinding(binding := self.prepared(feed))
        return binding.copy_outputs_to_cpu()[0]


@pytest.mark.parametrize("name", MODELS)
def test_only_the_new_rows_are_written(name):
    m, feed = MODELS[name]()
    session = open_session(m, optimize="static" in name)
    ours, theirs = Bound(session, m), Bound(cpu_session(m.bytes()), m)
    for position in (20, 21, 22, 200, 201, 5, 6):  # A caller may skip, and go back.
        np.testing.assert_allclose(ours.run(feed(position)), theirs.run(feed(position)), atol=0.02)
        for got, want in zip(ours.caches.values(), theirs.caches.values(), strict=True):
            np.testing.assert_allclose(got, want, atol=0.01)
            np.testing.assert_array_equal(got == UNTOUCHED, want == UNTOUCHED)
    runs = (partial(session.run_with_iobinding, ours.prepared(feed(n))) for n in range(7, 11))
    assert not any(python_calls_during(run) for run in runs)
    (node,) = provider_of(session).nodes
    outputs = [y for each in node.variants[:2] for y in each.outputs.values()]
    assert all(np.prod(y.shape) < ROWS * WIDTH for y in outputs)

    unbound = feed(8) | ours.caches
    assert_outputs(session, unbound, reference(m, unbound), atol=0.02)


def test_a_static_graph_is_not_compiled_again_for_a_caller_who_does_not_bind():
    m, feed = MODELS["attention, static"]()
    session = open_session(m, optimize=True)
    assert_outputs(session, m.feed | feed(9), reference(m, m.feed | feed(9)), atol=0.02)
    assert provider_of(session).state().compilations == 1


@pytest.mark.parametrize("verify", ["first", "off"])
def test_a_position_outside_the_cache_is_an_error_that_writes_nothing(verify):
    m, feed = MODELS["TensorScatter"]()
    bound = Bound(open_session(m, verify=verify), m)
    bound.run(feed(3))
    before = bound.caches["past0"].copy()
    with pytest.raises(Exception, match=r"out of range|graphExecute"):
        bound.run(feed(ROWS))
    np.testing.assert_array_equal(bound.caches["past0"], before)
