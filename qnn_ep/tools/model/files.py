"""The files that a model and its inputs consist of, which no command may write over."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from qnn_ep.ir.source.messages import data_locations
from qnn_ep.options import PATH, parse_value

if TYPE_CHECKING:
    import onnx


def files_read(*sources: object) -> Iterator[Path]:
    """Of models and of inputs. One that is given in memory has none."""
    for source in sources:
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            yield from path.glob("**/input_*.pb") if path.is_dir() else (path, *_companions(path))


def files_written_by(options: Mapping[str, object]) -> list[Path]:
    """By these provider options. The recorder itself refuses a folder that has foreign files."""
    given = {key.strip().lower(): value for key, value in options.items()}
    csv = parse_value("profiling_file_path", given.get("profiling_file_path"), PATH)
    return [csv] if csv else []


def _companions(path: Path) -> Iterator[Path]:
    """A model's external weights and context binaries."""
    import onnx

    if path.suffix.lower() in (".npy", ".npz"):
        return
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception:  # Whoever reads the file will say what is wrong with it.
        return
    names = {entry.value for entry in data_locations(model)}
    for node in (node for node in model.graph.node if node.op_type == "EPContext"):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if {"embed_mode", "ep_cache_context"} <= attributes.keys() and not attributes[
            "embed_mode"
        ].i:
            names.add(os.fsdecode(attributes["ep_cache_context"].s))
    yield from (folder / name for folder in (path.parent, path.resolve().parent) for name in names)


def follow_links(model: onnx.ModelProto, path: Path) -> Path:
    """The folder of the model's external data, for when it is loaded from bytes.

    A download cache links the model and its data into one other folder, under other names. Given
    bytes, ONNX Runtime follows no such link, so the model is changed to name the real files.
    """
    folder, real = path.absolute().parent, path.resolve().parent
    entries = list(data_locations(model))
    targets = {name: (folder / name).resolve() for name in {entry.value for entry in entries}}
    if not path.is_symlink() or not all(each.is_relative_to(real) for each in targets.values()):
        return folder
    for entry in entries:
        entry.value = targets[entry.value].relative_to(real).as_posix()
    return real
