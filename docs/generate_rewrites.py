"""Writes the table of rewrites into performance.md."""

from __future__ import annotations

import re
from pathlib import Path

from qnn_ep.rewrites import REWRITES

PAGE = Path(__file__).with_name("performance.md")
MARKED = re.compile(r"(?<=<!-- rewrites -->\n).*(?=<!-- end of rewrites -->)", re.DOTALL)


def render() -> str:
    lines = ["| Name | What it does | Condition | Default |", "|---|---|---|---|"]
    for each in REWRITES:
        default = ("on" if each.default else "off") + ", tuned" * each.tuned
        lines.append(f"| `{each.name}` | {each.effect} | {each.condition} | {default} |")
    return MARKED.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
