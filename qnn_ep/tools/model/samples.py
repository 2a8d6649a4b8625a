"""The user's samples. Each is read when it is needed, so memory does not grow with their number."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from qnn_ep.errors import InputError
from qnn_ep.tools.model.array_files import load_arrays, save_arrays
from qnn_ep.tools.model.files import FilePath
from qnn_ep.tools.model.inputs import Feed, InputSpec, fit_inputs

SampleSource: TypeAlias = FilePath | Iterable[Mapping[str, Any]]
MOST_STREAMED = 4096  # An iterator may be endless, and what it gives is kept on the disk.


class Sample(NamedTuple):
    label: str
    load: Callable[[], Feed]


@dataclass(frozen=True)
class Samples:
    """`is_cut` says that an iterator had more."""

    each: Sequence[Sample]
    is_cut: bool = False

    def __len__(self) -> int:
        return len(self.each)

    def __iter__(self) -> Iterator[Feed]:
        return (sample.load() for sample in self.each)

    def __getitem__(self, index: int) -> Feed:
        return self.each[index].load()

    def picked(self, indices: Iterable[int]) -> Samples:
        return Samples([self.each[index] for index in indices], self.is_cut)


def sample_files(source: object) -> list[Path]:
    """Those in a folder and its subfolders, in the order in which a person would number them."""
    if not isinstance(source, str | os.PathLike):
        return []
    folder = Path(source).expanduser()
    if not folder.is_dir():
        problem = "is one file" if folder.exists() else "does not exist"
        raise InputError(f"'{folder}' {problem}; the samples are a folder of .npz files")
    found, visited = list[Path](), set[Path]()
    for place, folders, names in os.walk(folder, followlinks=True):
        real = Path(place).resolve()
        folders[:] = [] if real in visited else sorted(x for x in folders if x[0] != ".")
        names[:] = [] if real in visited else [x for x in names if x[0] != "."]
        visited.add(real)
        found += (Path(place, x) for x in names if x.lower().endswith((".npy", ".npz")))
        found += [Path(place)] * ("input_0.pb" in names)
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def read_samples(source: SampleSource, specs: Sequence[InputSpec], scratch: Path) -> Samples:
    """An iterator's samples are written to `scratch`, since it may reuse its arrays."""

    def sample(label: str, read: Callable[[], object]) -> Sample:
        return Sample(label, partial(_fitted, label, read, specs))

    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        labelled = ((file.relative_to(folder).as_posix(), file) for file in sample_files(source))
        return Samples([sample(f"'{name}'", partial(load_arrays, x)) for name, x in labelled])
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError("the samples are a folder, or an iterable of dicts from name to array")
    if isinstance(source, Sequence):
        numbers = range(len(source))
        return Samples([sample(f"sample {n}", partial(source.__getitem__, n)) for n in numbers])
    stream, kept = iter(source), []
    for number, arrays in enumerate(itertools.islice(stream, MOST_STREAMED)):
        label, file = f"sample {number}", scratch / f"sample_{number}.npz"
        save_arrays(file, _fitted(label, partial(lambda x: x, arrays), specs))
        kept.append(sample(label, partial(load_arrays, file)))
    return Samples(kept, next(stream, None) is not None)


def _fitted(label: str, read: Callable[[], object], specs: Sequence[InputSpec]) -> Feed:
    if not isinstance(arrays := read(), Mapping):
        raise InputError(f"{label} is no dict from name to array")
    try:
        return fit_inputs(specs, arrays)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
