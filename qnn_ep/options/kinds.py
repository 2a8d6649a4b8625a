"""The kinds of value that options take, read from text or Python values, and written as text.

ONNX Runtime carries only text, and turns a list into its `repr`. So a list has two forms as text:
the plain one, with commas, and a Python literal, whose entries can hold any character.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, TypeAlias

from qnn_ep._util.text import did_you_mean
from qnn_ep.ir.chips import SOC_NUMBERS, chip_named

Buckets: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]  # Sizes, by a dimension's name.

# How the text of a collection starts: `['a'`, `[Path('a')`, `dict_keys([`, `<generator object`.
_PRINTED_OBJECT = re.compile(r"""[\[({]+([\w.]+\(|b?['"])|\w+\([\[{]|<.* at 0x""")


@dataclass(eq=False)
class Kind:
    values: str  # For the manual.
    from_text: Callable[[str], Any]
    from_items: Callable[[Any], Any] | None = None  # For a kind that takes a collection.
    # The ways to write a value, the plainest first.
    spellings: Callable[[Any], Iterable[str]] = lambda value: [str(value)]

    def parse(self, value: object) -> Any:
        """Raises ValueError with what it expected."""
        if isinstance(value, OpPackage):
            value = [value]
        elif isinstance(value, Path):
            value = os.path.join(".", value, "")  # noqa: PTH118 - keeps spaces, and a name `None`.
        elif isinstance(value, str) and self.from_items:
            value = _from_literal(value.strip())
        if not _is_collection(value):
            return self.from_text(_text(value).strip())
        if not self.from_items:
            raise ValueError("expected one value, not several")
        return self.from_items(value)

    def text(self, value: object) -> str:
        """What `parse` reads as `value` again."""
        *plainer, last = self.spellings(value)
        for text in plainer:
            with suppress(ValueError):
                if text != "None" and self.parse(text) == value:
                    return text
        return last


def _is_collection(value: object) -> bool:
    """An array of no axes is one value."""
    is_text = isinstance(value, str | bytes)
    return isinstance(value, Iterable) and not is_text and getattr(value, "ndim", 1) > 0


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _items(value: Any) -> list[Any]:
    if isinstance(value, Set):
        return sorted(value, key=lambda item: (len(str(item)), str(item)))
    return list(value) if _is_collection(value) else [value]


def _from_literal(text: str) -> object:
    """The collection that `text` spells, or else `text`."""
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(text) if text.startswith(("[", "(", "{", "set()")) else None
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        if _is_collection(value) and (repr(value) == text or not re.search(r"'\s+'", text)):
            return value
    if _PRINTED_OBJECT.match(text):
        raise ValueError(
            "it is how Python prints an object, and its entries cannot be told from that; "
            "give a list of plain strings and numbers"
        )
    return text


def choice(*names: str, result: Callable[[str], Any] = str) -> Kind:
    def parse(text: str) -> Any:
        if text.lower() not in names:
            raise ValueError(f"expected one of {', '.join(names)}{did_you_mean(text, names)}")
        return result(text.lower())

    return Kind(" ".join(f"`{name}`" for name in names), parse)


def integer(unit: str, least: int = 0) -> Kind:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,10}", text) or not least <= int(text) < 2**31:
            raise ValueError(f"expected {unit}, a whole number from {least}")
        return int(text)

    return Kind(unit, parse)


def _flag(text: str) -> bool:
    if text.lower() in ("1", "true", "on", "yes"):
        return True
    if text.lower() in ("0", "false", "off", "no"):
        return False
    raise ValueError("expected 0 or 1")


def _path(text: str) -> Path | None:
    """False and None reach us as text. A folder of such a name can be written `./None`."""
    if text.lower() == "true":
        raise ValueError("expected a path")
    try:
        return None if text.lower() in ("", "false", "none") else Path(text).expanduser()
    except RuntimeError:
        raise ValueError("there is no such home folder") from None


def _split(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _names(given: Any) -> tuple[str, ...]:
    if isinstance(given, Mapping) or any(map(_is_collection, names := _items(given))):
        raise ValueError("expected a flat list of names")
    return tuple(filter(None, map(_text, names)))


def _scaled_names(given: Any) -> tuple[str, ...]:
    names = _split(given) if isinstance(given, str) else _names(given)
    if not all(re.fullmatch(r".+:[0-9]{1,3}", name, re.S) for name in names):
        raise ValueError("expected names with an exponent, like 'Conv_3:8'")
    return names


def _soc(text: str) -> int:
    if "," in text:
        raise ValueError("a session has one SoC; `qnn-ep compile` takes --soc several times")
    if named := chip_named(text):
        return named.number
    if re.fullmatch(r"[0-9]{1,3}", text):
        return int(text)
    hint = did_you_mean(text, SOC_NUMBERS) or did_you_mean(f"Snapdragon {text}", SOC_NUMBERS)
    raise ValueError(f"expected a chip's product name, part or number{hint}")


@dataclass(frozen=True, slots=True)
class OpPackage:
    op: str
    path: str
    symbol: str
    target: str = ""

    @property
    def name(self) -> str:
        """Qualcomm's generator names a package's entry point after the package."""
        return self.symbol.removesuffix("InterfaceProvider")


def _op_package(entry: Any) -> OpPackage:
    if isinstance(entry, OpPackage):
        return entry
    if isinstance(entry, list | tuple):
        parts = list(map(_text, entry))
    else:
        found = re.fullmatch(r"([^:]+):((?:[A-Za-z]:[\\/])?[^:]+):([^:]+):?([^:]*)", _text(entry))
        parts = [part.strip() for part in found.groups()] if found else []
    if len(parts) not in (3, 4) or isinstance(entry, Mapping):
        raise ValueError("expected OpType:Path:Symbol[:Target]")
    return OpPackage(parts[0], str(_path(parts[1])), *parts[2:])


def _sizes(given: Any, least: int, expected: str) -> tuple[int, ...]:
    """Of a number, of several, or of text like `1x32`."""
    sizes = re.split(" *[x,] *", "x".join(map(str, _items(given))).strip().lower())
    if not all(re.fullmatch("[0-9]{1,9}", size) and int(size) >= least for size in sizes):
        raise ValueError(f"expected {expected}")
    return tuple(map(int, sizes))


def _shape_set(given: Any) -> dict[str, tuple[int, ...]]:
    expected = "sets like 'batch=1,tokens=32' or 'ids=1x32', joined by ';', or a list of dicts"
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [(name.strip(), sizes) for name, sizes in map(_name_and_sizes, _split(str(given)))]
    if not all(name and not isinstance(sizes, Set | Mapping) for name, sizes in pairs):
        raise ValueError(f"expected {expected}")
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a set gives one name twice; part sets with ';'")
    return {str(name): _sizes(sizes, 0, expected) for name, sizes in pairs}


def _shape_sets(given: Any) -> tuple[dict[str, tuple[int, ...]], ...]:
    items = [given] if isinstance(given, Mapping) else _items(given)
    sets = (each for item in items for each in (item.split(";") if type(item) is str else [item]))
    return tuple(filter(None, map(_shape_set, sets)))


def _name_and_sizes(text: str) -> tuple[str, str]:
    return text.rpartition("=")[::2]


def _buckets(given: Any) -> Buckets:
    """Sizes belong to the last name before them, or else to ""."""
    expected = "auto, off, or sizes like '64,128' or 'batch=8,tokens=64,128'"
    buckets: dict[str, tuple[int, ...]] = {}
    name = ""
    for item in list(given.items()) if isinstance(given, Mapping) else _items(given):
        if isinstance(item, list | tuple):
            if len(item) != 2 or not isinstance(item[0], str):
                raise ValueError("a list of lists does not say whose sizes they are; give a dict")
            name = item[0]
            buckets[name] = buckets.get(name, ()) + _sizes(item[1], 1, expected)
            continue
        for label, sizes in map(_name_and_sizes, _split(str(item).replace(";", ","))):
            name = label.strip() or name
            buckets[name] = buckets.get(name, ()) + _sizes(sizes, 1, expected)
    return tuple(buckets.items())


def _buckets_or_switch(text: str) -> Buckets | None:
    """None for off."""
    with suppress(ValueError):
        return () if text.lower() == "auto" or _flag(text) else None
    return _buckets([text])


def _plain(sizes: Mapping[str, tuple[int, ...]]) -> str:
    return ",".join(
        f"{name}={'x'.join(map(str, each))}".lstrip("=") for name, each in sizes.items()
    )


_ARCHITECTURES = choice("0", "68", "69", "73", "75", "79", "81", "85", "89", result=int)
ARCHITECTURE = Kind(_ARCHITECTURES.values, lambda v: _ARCHITECTURES.parse(v.lower().lstrip("v")))
SOC = Kind("number or name", _soc)
FLAG = Kind("`0` `1`", _flag, spellings=lambda on: [str(int(on))])
PATH = Kind("path", _path, spellings=lambda p: [str(p), os.path.join(".", p or "", "")])  # noqa: PTH118
NAMES = Kind("comma list", _split, _names, lambda names: [",".join(names), repr(list(names))])
SCALED_NAMES = Kind("`Conv_3:8`, comma list", _scaled_names, _scaled_names, NAMES.spellings)
OP_PACKAGES = Kind(
    "`OpType:Path:Symbol[:Target]`, comma list",
    lambda text: tuple(map(_op_package, _split(text))),
    lambda items: tuple(map(_op_package, _items(items))),
    lambda each: [",".join(":".join(astuple(p)) for p in each), repr(list(map(astuple, each)))],
)
SHAPE_SETS = Kind(
    "`batch=1,tokens=32;ids=2x16`",
    _shape_sets,
    _shape_sets,
    lambda sets: [";".join(map(_plain, sets)), repr(list(sets))],
)
BUCKETS = Kind(
    "`auto` `off` `64,128` `batch=8,tokens=64,128`",
    _buckets_or_switch,
    _buckets,
    lambda sizes: ["off"] if sizes is None else [_plain(dict(sizes)), repr(dict(sizes))],
)
