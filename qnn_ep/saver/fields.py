"""Checked access to the members of one JSON object from a trace, which may come from anywhere."""

from __future__ import annotations

import re
import struct
from typing import Any

from qnn_ep.saver.trace import Blob

UINT32 = range(2**32)
INT32 = range(-(2**31), 2**31)
UINT64 = range(2**64)

_CHECKSUM = re.compile(r"[0-9a-f]{16}")


class Malformed(Exception):
    """What is wrong with a record. The reader adds the file and the line."""


def as_integer(value: object, what: str, allowed: range = UINT32) -> int:
    if type(value) is not int or value not in allowed:
        raise Malformed(f"{what} is not an integer from {allowed.start} to {allowed.stop - 1}")
    return value


def as_text(value: object, what: str) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise Malformed(f"{what} is not a C string")
    try:
        value.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise Malformed(f"{what} is not a C string") from None
    return value


def as_blob(value: object, what: str) -> Blob | None:
    match value:
        case None:
            return None
        case [offset, size, str(checksum)] if _CHECKSUM.fullmatch(checksum):
            return Blob(
                as_integer(offset, f"the offset of {what}", UINT64),
                as_integer(size, f"the size of {what}", UINT64),
                int(checksum, 16),
            )
    raise Malformed(f"{what} is not an offset, a size and a checksum")


class Fields:
    """Each member is taken once. On leaving the `with` block, none may be left."""

    def __init__(self, value: object, what: str) -> None:
        if not isinstance(value, dict):
            raise Malformed(f"{what} is not an object")
        self._members: dict[str, Any] = value
        self._what = what

    def __enter__(self) -> Fields:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None and self._members:
            raise Malformed(
                f"{self._what} has the unknown member {next(iter(self._members))[:40]!r}"
            )

    def __contains__(self, key: str) -> bool:
        return key in self._members

    def take(self, key: str) -> object:
        return self._members.pop(key, None)

    def integer(self, key: str, allowed: range = UINT32) -> int:
        return as_integer(self._members.pop(key, 0), key, allowed)

    def text(self, key: str) -> str:
        return as_text(self.take(key), key)

    def flag(self, key: str) -> bool:
        value = self.take(key)
        if not isinstance(value, bool):
            raise Malformed(f"{key} is not true or false")
        return value

    def real(self, key: str, layout: str = "d") -> float:
        """A number, rounded to the `struct` type that `layout` names."""
        value = self._members.pop(key, 0.0)
        if type(value) not in (int, float) and value not in ("nan", "inf", "-inf"):
            raise Malformed(f"{key} is not a number")
        try:
            return float(struct.unpack(f"<{layout}", struct.pack(f"<{layout}", float(value)))[0])
        except OverflowError:
            raise Malformed(f"{key} is out of range") from None

    def blob(self, key: str) -> Blob | None:
        return as_blob(self.take(key), key)

    def items(self, key: str, most: int) -> list[object]:
        value = self._members.pop(key, [])
        if not isinstance(value, list) or len(value) > most:
            raise Malformed(f"{key} is not a list of at most {most} items")
        return value

    def integers(self, key: str, most: int, allowed: range = UINT32) -> tuple[int, ...]:
        return tuple(as_integer(item, key, allowed) for item in self.items(key, most))
