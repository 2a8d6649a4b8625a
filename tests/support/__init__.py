"""Helpers for the tests: small models, and checks of placement and values."""

from support.checks import check, check_declined, open_session, plan_of, qnn_ops, reference
from support.model import Model, normal, single

__all__ = [
    "Model",
    "check",
    "check_declined",
    "normal",
    "open_session",
    "plan_of",
    "qnn_ops",
    "reference",
    "single",
]
