"""Each operator on padded operands. A model takes `x` at one size after another.

Every size is held to the CPU provider, and all but the first must share one graph on the backend.
"""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from support import Model, assert_outputs, normal, open_session, reference

from qnn_ep.api import provider_of
from qnn_ep.backend.backend import keeping_graphs
from qnn_ep.compiler.padding.rules.table import RULES

LENGTHS = 11, 14, 23, 9, 32, 17
LOWEST = float(np.finfo("f4").min)


def feed_for(m, sizes, seed):
    """`m.shapes` has each input's sizes: numbers, or expressions in the symbols."""
    shapes = {name: [eval(str(n), {}, sizes) for n in shape] for name, shape in m.shapes.items()}
    feed = {name: normal(*shape, seed=seed + len(name)) for name, shape in shapes.items()}
    return feed | {name: make(**sizes) for name, make in m.made.items()}


class Changing(Model):
    def __init__(self, opset=21):
        super().__init__(opset)
        self.shapes, self.made = {}, {}

    def floats(self, *shape):
        name = "x" * (len(self.shapes) + 1)
        self.shapes[name] = shape
        return self.input(np.float32(0), name, shape)

    def given(self, make, *shape):
        name = self.input(make(n=2, p=2), f"given{len(self.made)}", shape)
        self.made[name] = make
        return name

    def size(self, x, axis):
        return self.Gather(self.Shape(x), [axis])

    def positions(self, x, axis):
        return self.Range(0, self.Gather(self.Shape(x), axis), 1)


def run_sizes(m, runs, **options):
    session = open_session(m, **{"shape_buckets": 32, **options})
    for seed, sizes in enumerate(runs):
        feed = feed_for(m, sizes, seed)
        expected = reference(m, feed)
        scale = max(float(np.abs(y).max()) for y in expected)
        is_float = all(y.dtype.kind == "f" for y in expected)
        assert_outputs(session, feed, expected, atol=4e-3 * scale if is_float else 0)
    (node,) = provider_of(session).nodes
    return SimpleNamespace(bucketing=node.bucketing, runners=node.runners)


def check_padded(m, runs=None, graphs=1, **options):
    node = run_sizes(m, runs or [{"n": n} for n in LENGTHS], **options)
    assert node.bucketing.refusal == ""
    assert [bool(each.padding) for each in node.runners] == [True] * graphs + [False]


def attend(m, x, mask=None):
    scores = m.MatMul(x, m.Transpose(m.Mul(x, 0.2), perm=[0, 2, 1]))
    return m.MatMul(m.Softmax(m.Add(scores, mask) if mask else scores), x)


def causal(m, x):
    places = m.positions(x, 1)
    return m.Where(m.LessOrEqual(places, m.Unsqueeze(places, [1])), 0.0, LOWEST)


def conv(m, x, taps=3, **flags):
    return m.Conv(x, normal(4, 4, taps, scale=0.3), normal(4), **flags)


def heads(m, x):
    sizes = m.Concat(m.size(x, 0), m.size(x, 1), [2, 4], axis=0)
    return m.Reshape(m.Transpose(m.Reshape(x, sizes), perm=[0, 2, 1, 3]), [4, -1, 4])


def recurrent(m, x):
    weights = normal(2, 16, 8, scale=0.3), normal(2, 16, 4, scale=0.3)
    steps = m.Transpose(x, perm=[1, 0, 2])
    m.LSTM(steps, *weights, hidden_size=4, direction="bidirectional", outputs=3)


def twice(m, x):
    return m.Concat(x, m.Neg(x), axis=1)


# x is [2, n, 8], and never zero in its padding.
ON_ROWS = {
    "attention": attend,
    "causal attention": lambda m, x: attend(m, x, causal(m, x)),
    "heads": lambda m, x: attend(m, heads(m, x)),
    "softmax over rows": lambda m, x: m.Softmax(x, axis=1),
    "log softmax": lambda m, x: m.LogSoftmax(x, axis=1),
    "gram matrix": lambda m, x: m.MatMul(m.Transpose(x, perm=[0, 2, 1]), x),
    "einsum": lambda m, x: m.Einsum(x, x, equation="...ti,...tj->...ij"),
    "sum": lambda m, x: m.ReduceSum(x, [1]),
    "mean": lambda m, x: m.ReduceMean(x, [1, 2], keepdims=0),
    "largest": lambda m, x: m.ReduceMax(m.Neg(m.Abs(x)), [1]),
    "length": lambda m, x: m.ReduceL2(x, [-2]),
    "argmax": lambda m, x: m.ArgMax(m.CumSum(m.Add(m.Abs(x), 1.0), 1), axis=1),
    "running sum from the end": lambda m, x: m.CumSum(x, 1, reverse=1),
    "layer norm": lambda m, x: m.LayerNormalization(x, normal(8), normal(8)),
    "first row": lambda m, x: m.Gather(x, 0, axis=1),
    "last row": lambda m, x: m.Gather(x, -1, axis=1),
    "run-time rows": lambda m, x: m.Gather(
        x, m.given(lambda n, **_: np.array([-2, n - 1]), 2), axis=1
    ),
    "last rows": lambda m, x: m.Slice(x, [-3], [2**62], [1]),
    "all but the ends": lambda m, x: m.Slice(x, [1, 2], [-1, 6], [1, 2]),
    "all but the last row": lambda m, x: m.Slice(m.Tanh(x), [0], [-1], [1]),
    "every other row": lambda m, x: m.Slice(x, [0], [2**62], [1], [2]),
    "reversed": lambda m, x: m.Slice(x, [-1], [-(2**62)], [1], [-1]),
    "rows of a table": lambda m, x: m.Add(x, m.Slice(normal(40, 8), [0], m.size(x, 1))),
    "divided by its size": lambda m, x: m.Div(x, m.Cast(m.size(x, 1), to=1)),
    "merged with the batch": lambda m, x: m.Softmax(m.Reshape(x, [-1, 8]), axis=0),
    "flattened": lambda m, x: m.ReduceSum(m.Flatten(x), [1]),
    "joined": lambda m, x: attend(m, twice(m, x)),
    "joined, then in order": lambda m, x: m.Slice(twice(m, x), [5], [-5], [1]),
    "tiled": lambda m, x: m.CumSum(m.Tile(x, [1, 2, 1]), 1),
    "expanded": lambda m, x: m.ReduceSum(m.Expand(m.ReduceMax(x, [1]), m.Shape(x)), [1]),
    "triangle": lambda m, x: m.Trilu(m.MatMul(x, m.Transpose(x, perm=[0, 2, 1]))),
    "split channels": lambda m, x: m.Mul(*m.Split(x, [4, 4], axis=2, outputs=2)),
    "sampled at its rows": lambda m, x: m.GridSample(
        normal(2, 3, 4, 4), m.Reshape(x, [2, -1, 4, 2])
    ),
    "lstm": recurrent,
}

# x is [1, 4, n].
ON_SIGNALS = {
    "convolutions": lambda m, x: conv(m, conv(m, x, pads=[1, 1]), pads=[2, 2], dilations=[2]),
    "strided": lambda m, x: m.GlobalAveragePool(conv(m, x, 4, strides=[3], pads=[0, 2])),
    "same padding": lambda m, x: conv(m, x, 4, auto_pad="SAME_UPPER"),
    "transposed": lambda m, x: m.ConvTranspose(x, normal(4, 2, 4), strides=[2], pads=[1, 1]),
    "max pool": lambda m, x: m.MaxPool(m.Neg(m.Abs(x)), kernel_shape=[3], pads=[1, 1]),
    "average pool": lambda m, x: m.AveragePool(x, kernel_shape=[5], pads=[2, 2], strides=[2]),
    "instance norm": lambda m, x: m.InstanceNormalization(x, normal(4), normal(4, seed=1)),
    "padded with a number": lambda m, x: m.Pad(x, [0, 0, 1, 0, 0, 3], 0.5),
    "reflected": lambda m, x: conv(m, m.Pad(x, [0, 0, 2, 0, 0, 2], mode="reflect"), 5),
    "stretched": lambda m, x: m.Resize(x, None, [1.0, 1.0, 2.0], mode="linear"),
}


@pytest.mark.parametrize("name", [*ON_ROWS, *ON_SIGNALS])
def test_no_padding_leaks(name):
    m = Changing()
    x = m.floats(2, "n", 8) if name in ON_ROWS else m.floats(1, 4, "n")
    (ON_ROWS | ON_SIGNALS)[name](m, m.Add(x, 0.5))
    check_padded(m)


def test_a_size_that_is_a_multiple_is_split():
    m = Changing()
    m.ReduceSum(m.Reshape(m.Relu(m.floats(1, "n", 8)), [1, -1, 4, 8]), [1])
    check_padded(m, [{"n": n} for n in (8, 12, 28, 4, 32)])


def test_both_sides_of_an_image_and_the_batch():
    m = Changing()
    x = m.Conv(m.floats("b", 3, "h", "w"), normal(4, 3, 3, 3), pads=[1] * 4)
    small = m.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    m.GlobalAveragePool(m.Resize(small, None, [1.0, 1.0, 2.0, 2.0]))
    sizes = (3, 9, 20), (4, 12, 7), (3, 31, 32), (3, 5, 6)
    check_padded(m, [dict(zip("bhw", each, strict=True)) for each in sizes])


@pytest.mark.parametrize("zero_point", [np.uint8(100), np.uint16(30000)], ids=["8 bits", "16 bits"])
def test_a_quantized_convolution_stays_quantized(zero_point):
    m, scale = Changing(), 12 / np.iinfo(zero_point.dtype).max
    w = m.DequantizeLinear((normal(8, 8, 3) * 30).astype("i1"), 0.005, np.int8(0))
    x = m.qdq(m.floats(1, 8, "n"), scale, zero_point)
    m.qdq(m.Conv(x, w, pads=[1, 1]), scale, zero_point)
    session = open_session(m, shape_buckets=32)
    with keeping_graphs() as graphs:
        for n in LENGTHS:
            feed = feed_for(m, {"n": n}, n)
            assert_outputs(session, feed, reference(m, feed), atol=0.06)
    _, padded = graphs.values()
    assert all(node.inputs[0].encoding for node in padded.nodes if node.op.name == "Conv2d")


DECLINED = {
    "TopK.*ranks along": lambda m, x: m.TopK(x, [2], axis=1, outputs=2),
    "LayerNormalization.*works along": lambda m, x: m.LayerNormalization(x, [1.0], axis=1),
    "Reshape.*mixes a changing axis": lambda m, x: m.Reshape(x, [8, -1, 2]),
    "Attention.*heads change": lambda m, x: m.Attention(
        *[m.Unsqueeze(m.Transpose(x, perm=[0, 2, 1]), [0])] * 3
    ),
    "Det.*no rule": lambda m, x: m.Det(m.Reshape(x, [-1, 2, 2])),
}


@pytest.mark.parametrize("reason", DECLINED, ids=range(len(DECLINED)))
def test_where_padding_could_leak_each_shape_is_compiled(reason):
    m = Changing(23)
    DECLINED[reason](m, m.floats(2, "n", 8))
    node = run_sizes(m, [{"n": n} for n in LENGTHS[:3]])
    assert re.search(reason, node.bucketing.refusal)
    assert [each.padding for each in node.runners] == [None] * 3


def test_a_rule_that_leaks_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, "Softmax", RULES["Relu"])
    m = Changing()
    attend(m, m.floats(2, "n", 8))
    node = run_sizes(m, [{"n": n} for n in LENGTHS[:2]])
    assert "the padded graph differs" in node.bucketing.refusal


def test_sizes_that_were_only_equal_by_chance_may_part():
    m = Changing()
    x, y = m.floats(1, "n", 8), m.floats(1, "p", 8)
    m.MatMul(m.Softmax(m.MatMul(x, m.Transpose(y, perm=[0, 2, 1]))), y)
    check_padded(m, [{"n": n, "p": p} for n, p in [(5, 5), (7, 7), (9, 4), (3, 30)]], graphs=2)


def test_a_bound_that_was_out_of_reach_takes_effect():
    m = Changing()
    m.ReduceSum(m.Slice(m.Relu(m.floats(2, "n", 8)), [-20], [2**62], [1]), [1])
    run_sizes(m, [{"n": n} for n in (5, 7, 20, 21, 30, 6)])


def test_rows_that_are_cut_off_the_end_reach_no_result():
    m = Changing()
    logs = m.Log(m.given(lambda n, **_: np.arange(n, dtype="f4")[None, ::-1, None], 1, "n", 1))
    finite = m.Slice(logs, [0], [-1], [1])
    m.MatMul(m.Transpose(finite, perm=[0, 2, 1]), finite)
    check_padded(m, [{"n": n} for n in (5, 7, 20, 30, 6)])


# A prompt, single steps, and then several tokens at once.
CHAT = [{"n": n, "p": p} for n, p in [(5, 0), (1, 5), (1, 6), (1, 31), (3, 7), (7, 20)]]
CONTRIB = {"domain": "com.microsoft"}


def spelled_out(m):
    x, past = m.floats(1, "n", 8), m.floats(1, "p", 8)
    mask = m.given(lambda n, p: np.arange(n + p)[None] != 1, 1, "total")
    present = m.Concat(past, m.Tanh(x), axis=1)
    places = m.Add(m.positions(x, 1), m.size(past, 1))
    allowed = m.And(m.LessOrEqual(m.positions(mask, 1), m.Unsqueeze(places, [1])), mask)
    scores = m.MatMul(x, m.Transpose(present, perm=[0, 2, 1]))
    m.output(m.MatMul(m.Softmax(m.Add(scores, m.Where(allowed, 0.0, LOWEST))), present), present)


def whole_op(op, *skipped, **flags):
    def build(m):
        new = [m.Tanh(m.floats(1, "n", 16)) for _ in range(3)]
        past = [m.floats(1, 2, "p", 8) for _ in range(2)]
        m.node(op, *new, *skipped, *past, outputs=3, **flags)

    return build


def grouped(length, is_packed):
    def build(m):
        widths = [128] if is_packed else [64, 32, 32]
        new = [m.Tanh(m.floats(1, "n", width)) for width in widths] + [None] * 2 * is_packed
        past = [m.floats(1, 2, length, 16) for _ in range(2)]
        mask = m.given(lambda n, p: np.ones((1, n + p), "i8"), 1, "total")
        last = m.Cast(m.Sub(m.ReduceSum(mask, [1]), 1), to=6)
        total, angles = m.Cast(m.Gather(m.Shape(mask), 1), to=6), normal(256, 8)
        m.GroupQueryAttention(
            *new, *past, last, total, np.cos(angles), np.sin(angles),
            num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3, **CONTRIB,
        )  # fmt: skip

    return build


DECODERS = {
    "spelled out": spelled_out,
    "Attention": whole_op("Attention", None, q_num_heads=2, kv_num_heads=2, is_causal=1),
    "MultiHeadAttention": whole_op(
        "MultiHeadAttention", None, None, None, num_heads=2, unidirectional=1, **CONTRIB
    ),
    "GroupQueryAttention": grouped("p", is_packed=False),
    "GroupQueryAttention in one buffer": grouped(200, is_packed=True),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_cache_grows_without_compiling_and_only_new_rows_leave_the_npu(name):
    m = Changing(23)
    DECODERS[name](m)
    node = run_sizes(m, CHAT)
    assert node.bucketing.refusal == ""
    several, one, prompt = node.runners
    assert (bool(several.padding), bool(one.padding)) == (True, True)
    rows = max(
        x.shape[2] for x in prompt.checked.pieces.variants[0].inputs.values() if len(x.shape) > 2
    )
    assert rows < 200  # A buffer is cropped from the first run on.
    assert all(np.prod(y.shape) <= 64 for y in one.checked.pieces.variants[0].outputs.values())


def at_index(m, x):
    return m.given(lambda n, **_: np.array([n - 1]), 1)


PICKS = {
    "an input": lambda m, x: m.Gather(x, at_index(m, x), axis=1),
    "computed": lambda m, x: m.Gather(x, m.Abs(at_index(m, x)), axis=1),
    "elements": lambda m, x: m.GatherElements(x, m.Expand(at_index(m, x), [2, 1, 8]), axis=1),
}


@pytest.mark.parametrize("name", PICKS)
def test_an_index_into_the_padding_is_an_error(name):
    m = Changing()
    PICKS[name](m, m.Relu(m.floats(2, "n", 8)))
    session = open_session(m, shape_buckets=32)
    for n in LENGTHS:
        feed = feed_for(m, {"n": n}, n)
        assert_outputs(session, feed, reference(m, feed))
    for index in (n, 31, -n - 1):
        with pytest.raises(Exception, match=r"an index of 'Gather.*' is out of range"):
            session.run(None, feed | {"given0": np.array([index])})
    assert_outputs(session, feed, reference(m, feed))


def test_a_sequence_length_into_the_padding_is_an_error():
    m = Changing()
    lengths = m.given(lambda n, **_: np.int32([n - 1]), 1)
    m.RNN(m.floats("n", 1, 8), normal(1, 4, 8), normal(1, 4, 4), None, lengths, hidden_size=4)
    session = open_session(m, shape_buckets="n=32")
    for n in LENGTHS:
        session.run(None, feed := feed_for(m, {"n": n}, n))
    with pytest.raises(Exception, match="a length is beyond the input"):
        session.run(None, feed | {"given0": np.int32([n + 1])})


def test_padded_tokens_stay_on_a_rotary_table():
    m, angles = Changing(), normal(48, 4)
    first = m.given(lambda n, **_: np.array([48 - n]), 1)
    m.RotaryEmbedding(m.floats(2, "n", 16), first, np.cos(angles), np.sin(angles), **CONTRIB)
    check_padded(m)


def test_padded_tokens_stay_on_the_rotary_table_of_an_attention():
    m = Changing()
    grouped("p", is_packed=False)(m)
    steps = [{"n": n, "p": p} for n, p in [(5, 0), (7, 200), (3, 253), (9, 247)]]
    node = run_sizes(m, steps)
    assert (node.bucketing.refusal, len(node.runners)) == ("", 2)


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_an_old_opset_is_padded_too(opset):
    m = Changing(opset)
    x = m.Relu(m.floats("n", 2, 4))
    sizes = m.Concat(m.size(x, 0), [-1], axis=0)
    m.MatMul(m.Reshape(x, sizes), normal(8, 8))
    check_padded(m, shape_buckets="n=32")
