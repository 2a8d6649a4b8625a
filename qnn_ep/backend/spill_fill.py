"""Contexts that share one buffer for what does not fit on the chip. They join as they load."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qnn_ep import _native
from qnn_ep.backend.configs import Config, spill_fill_config


@dataclass(eq=False)
class _Group:
    first: _native.Context  # It owns the buffer, and decided its size.
    size: int


@dataclass(eq=False)
class Sharing:
    """One session's."""

    group: _Group | None = None


class Member:
    """The context holds it, so it must not hold a context."""

    def __init__(self, sharing: Sharing, size: int, others: Sequence[Config]) -> None:
        self._sharing, self._size, self._others = weakref.ref(sharing), size, others

    def joined(self, load: Callable[[Sequence[Config]], _native.Context]) -> _native.Context:
        """One that needs more than the group's buffer starts a new group."""
        sharing = self._sharing() or Sharing()
        group = sharing.group if sharing.group and self._size <= sharing.group.size else None
        context = load(self._configs(group))
        sharing.group = group or _Group(context, self._size)
        self._context, self._group = weakref.ref(context), weakref.ref(sharing.group)
        return context

    def configs_after_restart(self) -> list[Config]:
        """The first to be loaded again starts a new group, since the old one's buffer is gone."""
        sharing, context = self._sharing() or Sharing(), self._context()
        assert context
        group = sharing.group
        if not group or group is self._group() or self._size > group.size:
            self._size, group = max(self._size, group.size if group else 0), None
        sharing.group = group or _Group(context, self._size)
        self._group = weakref.ref(sharing.group)
        return self._configs(group)

    def _configs(self, group: _Group | None) -> list[Config]:
        place = (group.first.address, group.size) if group else (0, self._size)
        return [*self._others, spill_fill_config(*place)]
