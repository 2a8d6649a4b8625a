"""Writes the table of optimizations into optimizations.md."""

from __future__ import annotations

import re
from pathlib import Path

from qnn_ep.compiler.pipeline import OPTIMIZATIONS

PAGE = Path(__file__).with_name("optimizations.md")
MARKED = re.compile(r"(?<=<!-- optimizations -->\n).*(?=<!-- end of optimizations -->)", re.DOTALL)


def render() -> str:
    lines = ["| Name | What it does | Condition | Tuned |", "|---|---|---|---|"]
    for step in OPTIMIZATIONS:
        if step.condition:
            effect, tuned = " ".join(step.function.__doc__.split()), "yes" if step.tuned else ""
            lines.append(f"| `{step.name}` | {effect} | {step.condition} | {tuned} |")
    return MARKED.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
