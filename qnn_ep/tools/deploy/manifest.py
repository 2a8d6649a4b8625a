"""The manifest, from which an app picks the compiled file for the sizes of its inputs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

from qnn_ep.tools.deploy.sizes import Sizes
from qnn_ep.tools.model.files import output_file

FORMAT_VERSION = 1


def write_manifest(path: Path, soc: int, files: Sequence[tuple[Path, Sizes]]) -> None:
    """The smallest comes first, so the first that takes the inputs is the cheapest."""
    entries = [_entry(*each) for each in files]
    entries.sort(key=lambda entry: sum(prod(x["most"]) for x in entry["inputs"]))
    content = {"format": FORMAT_VERSION, "soc_model": soc, "files": entries}
    with output_file(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _entry(file: Path, sizes: Sizes) -> dict[str, Any]:
    ends = {"least": sizes.least, "most": sizes.most}
    inputs = [
        {"name": spec.name, "type": spec.dtype.name}
        | {
            end: [at[n] if isinstance(n, str) else n for n in spec.shape]
            for end, at in ends.items()
        }
        for spec in sizes.specs
    ]
    return {"file": file.name, "sizes": sizes.described(), "inputs": inputs}
