import os

import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings
from hypothesis.internal.conjecture import providers

import qnn_ep
from qnn_ep.backend.install import install_cpu_backend

pytest.register_assert_rewrite("support")

# Hypothesis also draws the constants in whatever source files a process has imported, so a seed
# would give other examples after any edit, or on another worker.
assert callable(providers._get_local_constants)
providers._get_local_constants = providers.Constants

# `QNN_EP_TEST_PROFILE=long pytest` draws more examples, and new ones each time.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=25, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=100, **_COMMON)
settings.load_profile(os.environ.get("QNN_EP_TEST_PROFILE", "quick"))


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Property tests, and those that run each workaround on and off, are sweeps."""
    for item in items:
        if is_hypothesis_test(item.obj) or item.originalname.endswith("is_needed_and_works"):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def no_spot_checks(monkeypatch):
    """They depend on the clock, and would hide what the guard itself misses."""
    monkeypatch.setattr("qnn_ep.provider.check.margins._SHARE_OF_SPOT_CHECKS", 1e-9)


@pytest.fixture(scope="session")
def cpu_backend():
    """The QNN CPU backend's library, downloaded on first use."""
    return install_cpu_backend()


@pytest.fixture(params=["htp", "cpu"])
def backend(request):
    """A value for the `backend_type` option."""
    if request.param == "cpu":
        request.getfixturevalue("cpu_backend")
    return request.param


@pytest.fixture
def user_builder():
    """`qnn_ep.builder`, for the length of one test."""
    functions = []

    def builder(op, **keywords):
        def register(function):
            functions.append(function)
            return qnn_ep.builder(op, **keywords)(function)

        return register

    yield builder
    for function in functions:
        qnn_ep.remove_builder(function)
