"""A partition that does not finalize, through a real failure of the backend."""

import re

import pytest
from support import Model, check, normal, open_session, plan_of

import qnn_ep
from qnn_ep import Op


@pytest.fixture(autouse=True)
def failing_lowering(user_builder):
    """HTP validates this lowering of RMS norm, and then cannot finalize it."""

    @user_builder("RMSNormalization")
    def spelled_out(b, x, weight, *, axis, epsilon, stash_type):
        squares = b.emit(Op.ElementWisePower, x, b.scalar(2, like=x))
        shape = (*x.shape[:-1], 1)
        mean = b.emit(Op.ReduceMean, squares, shape=shape, axes=[x.rank - 1], keep_dims=True)
        root = b.emit(
            Op.ElementWiseSquareRoot, b.emit(Op.ElementWiseAdd, mean, b.scalar(epsilon, like=x))
        )
        inverse = b.emit(Op.ElementWiseDivide, b.scalar(1, like=x), root)
        return b.emit(Op.ElementWiseMultiply, weight, b.emit(Op.ElementWiseMultiply, x, inverse))


def layers(count, shape=None):
    m = Model(opset=23)
    x = m.input(normal(1, 4, 64), shape=shape)
    for index in range(count):
        x = m.MatMul(m.Tanh(x), normal(64, 64, seed=index, scale=0.1))
        x = m.RMSNormalization(x, normal(64), name=f"norm{index}")
    m.MatMul(x, normal(64, 64, scale=0.1))
    return m


@pytest.fixture
def options():
    return {"disable_quirks": "all", "rewrites": "-all"}


def test_only_the_nodes_responsible_go_to_the_cpu_with_one_warning(options):
    with pytest.warns(qnn_ep.QnnWarning) as caught:
        plan = plan_of(check(layers(3), allow_cpu=True, **options))
    assert {r.node.name: r.stage for r in plan.refusals} == {
        f"norm{i}": "finalize" for i in range(3)
    }
    assert len(plan.partitions) == 4
    (warning,) = caught
    assert re.search("'norm0'.*'norm2'.*graphFinalize failed with QNN_", str(warning.message))


def test_disabled_fallback_names_them(options):
    with pytest.raises(qnn_ep.BackendError, match=r"'norm0': graphFinalize failed with QNN_"):
        open_session(layers(1), **options)


def test_the_search_is_bounded_and_the_result_still_right(options):
    with pytest.warns(qnn_ep.QnnWarning, match="finalize_search_seconds"):
        session = check(layers(2), allow_cpu=True, finalize_search_seconds=0, **options)
    assert plan_of(session).partitions == ()


def test_a_variant_that_does_not_finalize_runs_on_the_cpu(options):
    with pytest.warns(qnn_ep.QnnWarning, match="'norm0': graphFinalize failed.*runs on the CPU"):
        check(layers(1, shape=[1, "tokens", 64]), allow_cpu=True, **options)
