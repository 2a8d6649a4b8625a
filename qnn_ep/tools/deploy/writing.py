"""Writes compiled models: checked and repaired in a hidden folder, then moved into place."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from qnn_ep._util.files import is_special, put_in_place, refuse_overwriting
from qnn_ep._util.scratch import scratch_folder
from qnn_ep.errors import InputError
from qnn_ep.options import Options
from qnn_ep.tools.deploy.records import Compiled, ModelToCompile, Packaging
from qnn_ep.tools.deploy.staging import stage, staged_path
from qnn_ep.tools.measure.isolation import child_process
from qnn_ep.tools.model.files import files_written_by, output_file

_BESIDE_THE_MODEL = (".jinja", ".json", ".model", ".spm", ".txt")  # Configuration and tokenizer.


def compile_together(
    models: Sequence[ModelToCompile],
    options: Options,
    packaging: Packaging,
    *,
    isolated: bool = False,
) -> list[Compiled]:
    """Into one folder: either all are written, or none. `isolated` uses a child process."""
    first, read = models[0].out, [path for x in models for path in (*x.files, *x.also_read)]
    for out in (x.out for x in models if x.out.is_dir() or is_special(x.out)):
        raise InputError(f"cannot write the compiled model over '{out}', which is no plain file")
    refuse_overwriting([*(x.out for x in models), *files_written_by(options)], lambda: read)
    with ExitStack() as stack:
        try:
            first.parent.mkdir(parents=True, exist_ok=True)
            hidden = stack.enter_context(scratch_folder(beside=first))
        except OSError as error:
            raise InputError(f"cannot write '{first}': {error.strerror}") from None
        child = stack.enter_context(child_process()) if isolated else None
        results, companions, staged = list[Compiled](), dict[Path, Path](), dict[Path, Path]()
        # A repair compiles a group again, so only models that share weights are in one.
        for number, group in enumerate([models] if packaging.share_weights else zip(models)):
            job = group, options, packaging, (folder := hidden / str(number))
            results += (made := child.call(stage, *job) if child else stage(*job))
            companions |= {path: folder / path.name for each in made for path in each.files[1:]}
            staged |= {model.out: staged_path(model, folder) for model in group}
        refuse_overwriting(companions, lambda: read)
        # The models go last, so that none ever names a file that is not there yet.
        for path, written in (companions | staged).items():
            put_in_place(written, path, models[0].files)
    return results


def files_beside(folder: Path) -> list[Path]:
    """Those that an app needs from a folder besides the models."""
    return [x for x in sorted(folder.iterdir()) if x.suffix in _BESIDE_THE_MODEL and x.is_file()]


def copy_beside(files: Iterable[Path], out: Path) -> None:
    for file in files:
        with output_file(out / file.name, [file]) as partial:
            shutil.copyfile(file, partial)
