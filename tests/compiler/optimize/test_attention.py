import numpy as np
import pytest
from support import normal
from support.optimizations import KINDS, U8, Net, check_optimization


def encoder(kind, tokens, heads=2, depth=32, mask_shape=None, fed_mask=True):
    m = Net(kind)
    x, mask = m.fed(1, tokens, heads * depth), None
    if mask_shape:
        values = -4 * (normal(*mask_shape) > 0.5).astype("f4")
        mask = m.held(m.input(values) if fed_mask else m.constant(values), -4.0, 0.0)
    m.held(m.Add(x, m.attention(x, tokens, heads, depth, mask)))
    return m


@pytest.mark.parametrize("kind", KINDS)
def test_keys_are_transposed_by_the_product(kind):
    m = Net(kind)
    keys = m.held(m.Transpose(m.fed(3, 40, 24), perm=[0, 2, 1]))
    m.held(m.MatMul(m.fed(3, 10, 24), keys), -24.0, 24.0)
    assert "Transpose" not in check_optimization(m, "transposed_keys")[0]


@pytest.mark.parametrize(("tokens", "fires"), [(65, True), (32, False)])
def test_an_8_bit_softmax_is_widened(tokens, fires):
    check_optimization(encoder(U8, tokens), "wide_softmax", fires=fires, cheaper=fires)


@pytest.mark.parametrize("kind", KINDS)
def test_heads_need_no_transposes(kind):
    on, _ = check_optimization(encoder(kind, 128, heads=3), "split_heads")
    assert (on.count("Softmax"), on.count("Transpose")) == (3, 0)


@pytest.mark.parametrize("fed_mask", [True, False])
@pytest.mark.parametrize("shape", [(1, 1, 1, 67), (67, 67), (1, 2, 67, 67), (2, 67, 1)])
def test_each_head_gets_its_part_of_a_mask(shape, fed_mask):
    on, _ = check_optimization(
        encoder("float", 67, mask_shape=shape, fed_mask=fed_mask), "split_heads"
    )
    assert on.count("Softmax") == 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [131, 140])
def test_rows_are_tiled_around_attention(kind, tokens):
    model = encoder(kind, tokens, mask_shape=(1, 1, tokens, tokens), fed_mask=False)
    assert "FullyConnected" not in check_optimization(model, "tile_rows")[0]


def test_attention_weights_that_are_an_output_keep_their_heads():
    m = encoder("float", 64)
    softmax = next(node for node in m.proto().graph.node if node.op_type == "Softmax")
    m.output(softmax.output[0], m.proto().graph.output[0].name)
    check_optimization(m, "split_heads", fires=False)


def test_padding_rows_reach_no_reduction_over_tokens():
    m = Net()
    y = m.attention(m.fed(1, 67, 64), 67, 2, 32)
    m.ReduceMean(m.Add(y, 5.0), np.array([1]))
    m.Softmax(y, axis=1)
    check_optimization(m, "tile_rows")


@pytest.mark.parametrize(
    ("queries", "rows", "fires"), [(1, 512, True), (3, 256, True), (1, 64, False)]
)
def test_a_cache_is_not_copied(queries, rows, fires):
    """As PyTorch exports it: two heads share each of the cache, and the keys are scaled."""
    m, total = Net(), rows + queries

    def present():
        x = m.Concat(m.fed(1, 2, rows, 64), m.Tanh(m.fed(1, 2, queries, 64)), axis=2)
        return m.Reshape(m.Expand(m.Unsqueeze(x, [2]), [1, 2, 2, total, 64]), [1, 4, total, 64])

    keys = m.Transpose(m.Reshape(present(), [4, total, 64]), perm=[0, 2, 1])
    keys = m.Mul(m.Reshape(keys, [1, 4, 64, total]), 0.125)
    m.MatMul(m.Softmax(m.MatMul(m.fed(1, 4, queries, 64), keys)), present())
    ops, _ = check_optimization(m, "cache_in_place", fires=fires)
    assert "Tile" not in ops
    assert ops.count("MatMul") == (4 if fires else 2)
