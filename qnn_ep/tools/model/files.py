"""The files that a model and its inputs consist of, and the files that the tools write."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from qnn_ep._util.files import Sources, atomic_write
from qnn_ep._util.scratch import on_termination
from qnn_ep.ir.source.messages import data_locations
from qnn_ep.options import Options, Trait

if TYPE_CHECKING:
    import onnx

FilePath: TypeAlias = str | os.PathLike[str]
_BESIDE_THE_MODEL = (".jinja", ".json", ".model", ".spm", ".txt")  # Configuration and tokenizer.


class EditedModel(NamedTuple):
    """A serialized model that still uses the external data of the one that it was made from."""

    content: bytes
    folder: Path | None


def source_and_config(model: Path | bytes | EditedModel) -> tuple[Path | bytes, dict[str, str]]:
    """What ONNX Runtime opens, and the session keys with which it finds the weights."""
    if not isinstance(model, EditedModel):
        return model, {}
    key = "session.model_external_initializers_file_folder_path"
    return model.content, {key: str(model.folder)} if model.folder else {}


@contextmanager
def output_file(path: Path, sources: Sources = ()) -> Iterator[Path]:
    """As `atomic_write`, and a signal that ends the process leaves no part of the file."""
    with ExitStack() as outermost, atomic_write(path, sources) as partial:
        outermost.enter_context(on_termination(partial.unlink))
        yield partial


def files_read(*sources: object) -> Iterator[Path]:
    """Of models and of inputs. One that is given in memory has none."""
    for source in sources:
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            yield from path.glob("**/input_*.pb") if path.is_dir() else (path, *_companions(path))


def files_beside(folder: Path) -> list[Path]:
    """Those that an app needs from a folder besides the models."""
    return [x for x in sorted(folder.iterdir()) if x.suffix in _BESIDE_THE_MODEL and x.is_file()]


def copy_beside(files: Iterable[Path], out: Path) -> None:
    for file in files:
        with output_file(out / file.name, [file]) as partial:
            shutil.copyfile(file, partial)


def files_written_by(options: Options) -> Iterable[Path]:
    """Not their folders: the recorder itself refuses one that has foreign files."""
    return filter(None, options.having(Trait.WRITES_FILE).values())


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
        is_beside = "embed_mode" in attributes and not attributes["embed_mode"].i
        if is_beside and "ep_cache_context" in attributes:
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
