import pytest
from support import checks


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """The self-check would hide a regression of the compiler, and the worker only costs time."""
    monkeypatch.setattr(checks, "default_options", checks.UNCHECKED)
