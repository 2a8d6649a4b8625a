"""The dataclass for private records."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def plain_record(cls: type[T]) -> type[T]:
    """Instances compare by identity, and it is mypy that holds them immutable.

    A frozen dataclass takes three times as long to define and to make, which shows in the time to
    open a session.
    """
    if "__repr__" not in vars(cls):
        cls.__repr__ = _describe  # type: ignore[method-assign]
    return dataclass(eq=False, repr=False)(cls)


def _describe(item: Any) -> str:
    shown = (f"{entry.name}={getattr(item, entry.name)!r}" for entry in fields(item))
    return f"{type(item).__name__}({', '.join(shown)})"
