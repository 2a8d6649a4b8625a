"""Helpers for the tests: small models, and checks of placement and values."""

from support.checks import (
    assert_outputs,
    check,
    check_declined,
    open_session,
    plan_of,
    python_calls_during,
    qnn_ops,
    qualcomm_session,
    reference,
)
from support.model import Model, normal, single
from support.process import command, python

__all__ = [
    "Model",
    "assert_outputs",
    "check",
    "check_declined",
    "command",
    "normal",
    "open_session",
    "plan_of",
    "python",
    "python_calls_during",
    "qnn_ops",
    "qualcomm_session",
    "reference",
    "single",
]
