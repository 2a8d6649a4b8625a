from support import check, normal, single


def test_conv_with_bias(backend):
    model = single("Conv", normal(1, 3, 8, 8), normal(4, 3, 3, 3), normal(4), pads=[1, 0, 1, 2])
    check(model, backend_type=backend)
