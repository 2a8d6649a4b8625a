"""The table of builders, and the calling of one by its signature."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from qnn_ep.errors import Unsupported
from qnn_ep.ir.source import NEWEST
from qnn_ep.ir.tensor import Array, Tensor

# An input that must be known when the graph is built. The builder gets it as an array.
Const: TypeAlias = Annotated[Array, "Const"]
Function = TypeVar("Function", bound=Callable[..., Any])


class NeedsConstant(Unsupported):
    """`tensor` is known only at run time, and the builder needs its value."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        super().__init__(f"input '{name}' must be a constant")
        self.tensor = tensor


def require(condition: object, reason: str) -> None:
    """Decline the node, for this reason, unless the condition holds."""
    if not condition:
        raise Unsupported(reason)


@dataclass(eq=False)
class _Schema:
    inputs: list[tuple[str, bool, Any]]  # Name, whether it is Const, default.
    variadic: bool
    attributes: frozenset[str] | None  # None takes any.
    required_attributes: frozenset[str]


@dataclass(eq=False)
class Builder:
    op: str
    domain: str
    since: int
    function: Callable[..., Any]
    limits: str
    quantized: bool  # It takes tensors that carry an encoding.
    builtin: bool

    @property
    def version(self) -> object:
        """What a user has set as `function.version`. Without it, nothing it builds is cached."""
        return getattr(self.function, "version", None)

    @cached_property
    def schema(self) -> _Schema:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        kinds = {p.kind for p in parameters}
        keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        return _Schema(
            [
                (p.name, bool(re.search(r"\bConst\b", str(p.annotation))), p.default)
                for p in parameters
                if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
            ],
            inspect.Parameter.VAR_POSITIONAL in kinds,
            None if inspect.Parameter.VAR_KEYWORD in kinds else frozenset(p.name for p in keywords),
            frozenset(p.name for p in keywords if p.default is p.empty),
        )

    def call(self, emitter: object, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """`inputs` are tensors, None for an absent one, or array-likes where Const is asked for."""
        schema = self.schema
        if schema.attributes is not None and (unknown := attributes.keys() - schema.attributes):
            raise Unsupported(f"attribute '{min(unknown)}' is not supported")
        if missing := schema.required_attributes - attributes.keys():
            raise Unsupported(f"attribute '{min(missing)}' is missing")
        extra = list(inputs[len(schema.inputs) :])
        if not schema.variadic:
            require(
                all(x is None for x in extra), f"only {len(schema.inputs)} inputs are supported"
            )
            extra = []
        padded = [*inputs, *[None] * len(schema.inputs)]
        arguments = [_argument(x, *spec) for spec, x in zip(schema.inputs, padded, strict=False)]
        return self.function(emitter, *arguments, *extra, **attributes)


def _argument(given: Any, name: str, is_const: bool, default: Any) -> Any:
    if given is None:
        require(default is not inspect.Parameter.empty, f"input '{name}' is missing")
        return default
    if not is_const:
        return given
    if not isinstance(given, Tensor):
        return np.asarray(given)
    if not given.is_constant:
        raise NeedsConstant(name, given)
    return given.value


_BUILTIN: defaultdict[str, list[Builder]] = defaultdict(list)
_users: list[Builder] = []


def builder(
    op: str, *, domain: str = "", since: int = 1, limits: str = "", quantized: bool = False
) -> Callable[[Function], Function]:
    """Register a function that lowers the ONNX operator `op`, from opset `since` on.

    After the emitter, its positional parameters are the operator's inputs and its keyword-only
    ones are the attributes. A user's builder overrides the built-in one. `limits` is one line for
    the operator reference. See docs/builders.md.
    """
    if not isinstance(op, str):
        raise TypeError('builder takes the name of an operator, as in @builder("Relu")')

    def register(function: Function) -> Function:
        builtin = getattr(function, "__module__", "").startswith("qnn_ep.")
        own_domain = "" if domain == "ai.onnx" else domain
        entry = Builder(op, own_domain, since, function, limits, quantized, builtin)
        (_BUILTIN[op] if builtin else _users).append(entry)
        return function

    return register


def remove_builder(function: Callable[..., Any]) -> None:
    """Undo `builder`, for sessions that are opened from now on."""
    _users[:] = [entry for entry in _users if entry.function is not function]


def user_builders() -> tuple[Builder, ...]:
    """Those that are registered now. A session keeps the ones that it was opened with."""
    return tuple(_users)


def builtin_builders() -> list[Builder]:
    return [entry for entries in _BUILTIN.values() for entry in entries]


def find_builder(
    users: Sequence[Builder], op: str, domain: str, version: int = NEWEST
) -> Builder | None:
    """A user's before ours, then the highest `since` that applies, then the last registered."""
    fitting = [b for b in _named(users, op) if b.domain == domain and b.since <= version]
    return max(reversed(fitting), key=lambda b: (not b.builtin, b.since), default=None)


def find_for_decomposition(users: Sequence[Builder], op: str) -> Builder | None:
    """The newest one, in any domain. Ours comes first, so that an override can fall back on it."""
    return max(_named(users, op), key=lambda b: (b.builtin, not b.domain, b.since), default=None)


def _named(users: Sequence[Builder], op: str) -> list[Builder]:
    return [*_BUILTIN.get(op, ()), *(entry for entry in users if entry.op == op)]
