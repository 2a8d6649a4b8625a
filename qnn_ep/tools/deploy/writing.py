"""Writes compiled models: checked and repaired in a hidden folder, then moved into place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import inf
from pathlib import Path

from qnn_ep._util.files import is_special, put_in_place, refuse_overwriting
from qnn_ep._util.scratch import scratch_folder
from qnn_ep.errors import InputError
from qnn_ep.options import Options
from qnn_ep.tools.deploy.records import Compiled, ModelToCompile, Packaging
from qnn_ep.tools.deploy.staging import stage, staged_path
from qnn_ep.tools.measure.isolation import Child, child_process
from qnn_ep.tools.measure.runners import chip_for
from qnn_ep.tools.model.files import files_written_by

# Qualcomm's limits on sharing weights. A context holds 4 GB, of which a graph needs some to run.
MOST_BINARY_MB, _MOST_SHARING_GRAPHS, _SHARING_SINCE = 3000, 64, 73


class Output:
    """Files that wait in a hidden folder until all are done."""

    def __init__(self, hidden: Path, options: Options, child: Child | None) -> None:
        self._hidden, self._options, self._child = hidden, options, child
        self._numbers = itertools.count()
        self.waiting: dict[Path, Path] = {}  # By where they go. None names a later one.

    def place_for(self, path: Path) -> Path:
        self.waiting[path] = self._hidden / path.name
        return self.waiting[path]

    def compile(
        self, models: Sequence[ModelToCompile], packaging: Packaging, most_bytes: float = inf
    ) -> tuple[list[Compiled], int]:
        """Also gives the largest file's size. If that is past the most, nothing is kept."""
        notes: tuple[str, ...] = ()
        if packaging.share_weights and len(models) > 1:
            chip = chip_for(self._options)
            if 0 < chip.architecture < _SHARING_SINCE:
                notes = (f"{chip.name} cannot share weights, so each graph has its own",)
                packaging = packaging._replace(share_weights=False)
            _check_sharing(len(models) * packaging.share_weights, 0)
        results, files = list[Compiled](), dict[Path, Path]()
        # A repair compiles a group again, so only models that share weights are in one.
        for group in [models] if packaging.share_weights else zip(models):
            folder = self._hidden / str(next(self._numbers))
            job = group, self._options, packaging, folder
            results += (made := self._child.call(stage, *job) if self._child else stage(*job))
            files |= {path: folder / path.name for each in made for path in each.files[1:]}
            files |= {model.out: staged_path(model, folder) for model in group}
        largest = max(file.stat().st_size for file in files.values())
        if largest > most_bytes:
            for file in files.values():
                file.unlink()
            return [], largest
        if packaging.share_weights and len(models) > 1:
            _check_sharing(sum(each.partitions for each in results), largest)
        self.waiting |= files
        return [replace(each, notes=(*each.notes, *notes)) for each in results], largest


def _check_sharing(graphs: int, size: int) -> None:
    if graphs > _MOST_SHARING_GRAPHS:
        raise InputError(
            f"at most {_MOST_SHARING_GRAPHS} graphs can share weights, not {graphs}; "
            "give --no-share"
        )
    if size > MOST_BINARY_MB * 10**6:
        raise InputError(
            f"graphs can share at most {MOST_BINARY_MB:,} MB, not {size // 10**6:,}; "
            "give --no-share"
        )


@contextmanager
def output_folder(
    first: Path,
    sources: Sequence[Path],
    also_read: Sequence[Path],
    options: Options,
    *,
    isolated: bool = False,
) -> Iterator[Output]:
    """The folder of `first` gets all the files, or none. `isolated` compiles in a child process."""
    read = [*sources, *also_read]
    refuse_overwriting(files_written_by(options), lambda: read)
    with ExitStack() as stack:
        try:
            first.parent.mkdir(parents=True, exist_ok=True)
            hidden = stack.enter_context(scratch_folder(beside=first))
        except OSError as error:
            raise InputError(f"cannot write '{first}': {error.strerror}") from None
        output = Output(hidden, options, stack.enter_context(child_process()) if isolated else None)
        yield output
        refuse_overwriting(output.waiting, lambda: read)
        for path, written in output.waiting.items():
            put_in_place(written, path, sources)


def compile_together(
    models: Sequence[ModelToCompile],
    options: Options,
    packaging: Packaging,
    *,
    isolated: bool = False,
) -> list[Compiled]:
    read = [path for x in models for path in (*x.files, *x.also_read)]
    for out in (x.out for x in models if x.out.is_dir() or is_special(x.out)):
        raise InputError(f"cannot write the compiled model over '{out}', which is no plain file")
    refuse_overwriting((x.out for x in models), lambda: read)
    with output_folder(models[0].out, models[0].files, read, options, isolated=isolated) as output:
        return output.compile(models, packaging)[0]
