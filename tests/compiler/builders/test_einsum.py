import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import check, normal, single

SIZES = {"a": 2, "b": 3, "c": 4, "d": 1, "e": 5, "F": 3}
terms = st.text(st.sampled_from(list(SIZES)), min_size=1, max_size=4)


@given(st.data(), st.lists(terms, min_size=1, max_size=3), st.booleans(), st.integers(1, 3))
def test_einsum(backend, data, texts, explicit, fed):
    equation = ",".join(texts)
    if explicit:
        output = data.draw(st.lists(st.sampled_from(sorted(set("".join(texts)))), unique=True))
        equation += "->" + "".join(output)
    operands = [abs(normal(*map(SIZES.get, text), seed=i)) for i, text in enumerate(texts)]
    model = single("Einsum", *operands, inputs=fed, equation=equation)
    check(model, expected=[np.asarray(np.einsum(equation, *operands))], backend_type=backend)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij, ...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("bhwc,hkc->bhwk", [(2, 3, 4, 8), (3, 5, 8)]),
        ("nhwpqc->nchpwq", [(1, 2, 3, 2, 2, 3)]),
        ("ij,ij->ij", [(3, 4), (3, 1)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_ellipses_and_broadcasts(backend, equation, shapes):
    operands = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    check(single("Einsum", *operands, inputs=2, equation=equation), backend_type=backend)
