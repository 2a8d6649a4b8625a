"""Forms that pay at the sizes that people use."""

import numpy as np
import pytest
from support import normal
from support.optimizations import FLOAT, KINDS, U16, Net, check_optimization

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", [FLOAT, U16])
def test_each_half_of_a_gated_product_gets_its_own(kind):
    m = Net(kind)
    halves = m.Split(m.linear(m.fed(1, 256, 64), 64, 256), axis=2, num_outputs=2, outputs=2)
    m.held(m.Mul(m.held(halves[0]), m.held(m.Gelu(m.held(halves[1])))), -12, 12)
    on, off = check_optimization(m, "split_projections")
    assert (on.count("FullyConnected"), off.count("FullyConnected")) == (2, 1)


@pytest.mark.parametrize("length", [600, 601, 608])
def test_a_stem_stays_folded_through_its_stride(length):
    m = Net()
    x = m.Relu(m.conv(m.fed(1, 128, length), 128, 128, 3, pads=[1, 1]))
    m.Relu(m.conv(x, 128, 128, 3, pads=[1, 1], strides=[2]))
    check_optimization(m, "tile_rows", cheaper=True)


def test_long_attention_is_split_whatever_its_heads_size():
    m = Net()
    m.attention(m.fed(1, 1024, 40), 1024, 2, 20)
    on, _ = check_optimization(m, "split_heads")
    assert on.count("Softmax") == 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("after", "value", "fires"), [(1, 0, True), (3, 0, False), (1, 2, False)])
def test_a_pad_of_zeros_joins_its_convolution(kind, after, value, fires):
    m = Net(kind)
    padded = m.Pad(m.fed(1, 3, 16, 16), [0, 0, 0, 0, 0, 0, after, after], float(value))
    m.conv(m.held(padded), 16, 3, 3, 3, strides=[2, 2])
    on, _ = check_optimization(m, "pad_in_convolution", fires=fires)
    assert not fires or not {"Pad", "Concat"} & {*on}


@pytest.mark.parametrize("low", [-6, -3])
def test_one_rows_rms_norm_runs_as_a_layer_norm(low):
    m = Net(U16)
    x = m.held(m.input(normal(1, 1, 576).clip(-3)), low, 6)
    m.held(m.SimplifiedLayerNormalization(x, 1 + normal(576, scale=0.1)))
    on, _ = check_optimization(m, "rms_as_layer_norm", cheaper=True)
    assert "LayerNorm" in on


def test_a_quantized_rms_norm_is_found_with_an_epsilon_under_a_step():
    m = Net(U16)
    x = m.fed(1, 32, 64)
    mean = m.held(m.ReduceMean(m.held(m.Mul(x, x), 0, 36), [2]), 0, 8)
    root = m.held(m.Sqrt(m.held(m.Add(mean, np.float32(1e-7)), 0, 8.5)), 0, 3)
    m.held(m.Div(x, root))
    on, _ = check_optimization(m, "quantized_rms_norms", cheaper=True, against_float=True)
    assert "RmsNorm" in on


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("taps", [7, 11])
def test_narrow_quantized_convolutions_are_folded_for_a_long_window(kind, taps):
    m, fires = Net(kind), taps > 7 and kind != FLOAT
    x = m.conv(m.fed(1, 16, 384), 16, 16, taps, pads=[taps // 2] * 2)
    m.conv(m.conv(x, 16, 16, 3, pads=[1, 1]), 16, 16, taps, pads=[taps // 2] * 2)
    check_optimization(m, "tile_rows", fires=fires, cheaper=fires)


@pytest.mark.parametrize("kind", [FLOAT, U16])
def test_a_small_feature_map_is_transposed_as_a_matrix(kind):
    m = Net(kind)
    m.conv(m.fed(1, 32, 3, 3), 448, 32, 1, 1)
    check_optimization(m, "narrow_transposes", cheaper=True)


def test_patches_are_unfolded_by_a_product():
    m = Net()
    m.Transpose(m.Relu(m.fed(128, 2, 4, 3)), perm=[0, 2, 1, 3])
    on, _ = check_optimization(m, "narrow_transposes", cheaper=True)
    assert "Transpose" not in on


def test_a_mask_of_pairs_needs_no_product():
    m = Net()
    mask = m.input(np.int64([[0, 1, -2, 3] * 8]))
    pairs = m.Cast(m.Mul(m.Unsqueeze(mask, [1]), m.Unsqueeze(mask, [2])), to=9)
    m.Where(pairs, m.fed(1, 32, 32), -9.0)
    on, _ = check_optimization(m, "paired_masks", cheaper=True)
    assert "ElementWiseMultiply" not in on
