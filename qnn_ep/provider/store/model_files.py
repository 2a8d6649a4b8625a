"""The files that hold a model's weights."""

from __future__ import annotations

import os
from pathlib import Path

from qnn_ep._util.files import PRIVATE, Sources
from qnn_ep.ir.source import messages

_LOCATION_KEY = b"\n\x08location"  # As protobuf writes the key that names an external file.


def external_data(model: Path) -> list[Path]:
    """Beside the model, and beside the file that it links to."""
    if model.suffix.lower() == ".ort" or not _mentions_a_location(model):
        return []
    proto = messages.model_class().FromString(model.read_bytes())
    names = {os.fsdecode(entry.value) for entry in messages.data_locations(proto)}
    return [folder / name for folder in (model.parent, model.resolve().parent) for name in names]


def _mentions_a_location(model: Path) -> bool:
    """Parsing a model that has its weights inside would take twice its size in memory."""
    with model.open("rb") as file:
        block = b""
        while more := file.read(1 << 20):
            if _LOCATION_KEY in (block := block[-len(_LOCATION_KEY) :] + more):
                return True
    return False


def weight_sources(model: Path | None) -> Sources:
    """A model that was given as bytes, or that cannot be read again, counts as private."""
    try:
        return [model, *external_data(model)] if model and model.is_file() else PRIVATE
    except Exception:  # Protobuf's errors have no narrower base.
        return PRIVATE
