"""Write a trace as a C program, with the header and the Makefile that it needs."""

from __future__ import annotations

import functools
import math
import re
from pathlib import Path
from typing import Any

import jinja2

from qnn_ep._util import resources
from qnn_ep._util.files import atomic_write
from qnn_ep.saver.program import make_program
from qnn_ep.saver.trace import C_FILE, Trace

HEADER_FILE = "qnn_replay.h"
# The recorder removes a Makefile only if it begins like this (native/recorder/folder.cpp).
MAKEFILE_SIGNATURE = b"# Written by qnn-ep"

# Leaves out "?" for trigraphs, and "*" so that a string is safe within a comment too.
_UNSAFE_IN_C = re.compile(rb"[^ !#-)+->@-\[\]-~]")
_OWN_INCLUDE = re.compile(r'^#include "(?:abi/)?(.+)"\n', re.MULTILINE)

# The C type of each structure that stands behind a pointer or in a list, by the field's name.
_ITEM_TYPES = {
    "configs": "Config", "custom": "uint32_t", "dims": "uint32_t", "dynamic": "uint8_t",
    "inputs": "Buffer", "op": "Op", "outputs": "Buffer", "package": "const char*",
    "params": "Param", "quantization": "Quantization",
}  # fmt: skip


def c_string(text: str) -> str:
    raw = text.encode("utf-8", "surrogateescape")
    escaped = _UNSAFE_IN_C.sub(lambda byte: b"\\%03o" % byte[0][0], raw)
    return f'"{escaped.decode("ascii")}"'


def c_value(value: Any, field: str = "") -> str:
    """The initializer of a value from a program."""
    if isinstance(value, str):
        return c_string(value)
    if isinstance(value, int):
        is_hex = field in ("bits", "checksum", "data_type") or value >= 2**63
        return f"{value:#x}u" if is_hex else str(int(value))
    if isinstance(value, float):
        if math.isfinite(value):
            return re.sub(r"\.?0*p", "p", value.hex()) if value else "0"
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    if isinstance(value, list):
        are_indices = field in ("inputs", "outputs") and isinstance(value[0], int)
        item_type = "uint32_t" if are_indices else _ITEM_TYPES[field]
        return f"LIST({item_type}, {', '.join(map(c_value, value))})"
    members = ", ".join(f".{name} = {c_value(member, name)}" for name, member in value.items())
    return (f"&(const {_ITEM_TYPES[field]})" if field else "") + "{" + (members or "0") + "}"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(resources.installed("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["c"] = c_value
    return environment


@functools.cache
def header_text(name: str = f"replay/{HEADER_FILE}") -> str:
    """An installed header as one file, with each header of ours that it includes written out."""
    seen: set[str] = set()

    def expand(path: str) -> str:
        if path in seen:
            return ""
        seen.add(path)
        text = (resources.installed("templates") / path).read_text(encoding="utf-8")
        return _OWN_INCLUDE.sub(lambda include: expand(include[1]), text)

    return expand(name)


def render(trace: Trace, folder: Path | None = None) -> list[Path]:
    """Write the files into `folder`, by default the dump's own, and return them."""
    folder = folder or trace.folder
    makefile = folder / "Makefile"
    if makefile.exists() and not (
        makefile.is_file() and makefile.read_bytes().startswith(MAKEFILE_SIGNATURE)
    ):
        makefile = folder / "saver_output.mk"
    template = _environment().get_template
    files = {
        folder / HEADER_FILE: header_text(),
        makefile: template("Makefile.jinja").render(),
        folder / C_FILE: template(f"{C_FILE}.jinja").render(
            trace=trace, program=make_program(trace)
        ),
    }
    for path, text in files.items():
        with atomic_write(path, [trace.params]) as partial:
            partial.write_text(text, encoding="utf-8", newline="\n")
    return list(files)
