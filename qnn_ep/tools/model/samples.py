"""The user's samples, checked and split into those to calibrate on and those to judge by."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qnn_ep.errors import InputError
from qnn_ep.tools.model.array_files import load_arrays
from qnn_ep.tools.model.files import FilePath
from qnn_ep.tools.model.inputs import Feed, InputSpec, fit_inputs

SampleSource: TypeAlias = FilePath | Iterable[Mapping[str, Any]]
MOST_SAMPLES = 256
_MOST_HELD_OUT = 4  # Each runs on the emulator, once for each candidate.


class Samples(NamedTuple):
    calibration: Sequence[Feed]
    held_out: Sequence[Feed]


def sample_files(source: SampleSource) -> list[Path]:
    if not isinstance(source, str | os.PathLike):
        return []
    folder = Path(source).expanduser()
    if not folder.is_dir():
        problem = "is one file" if folder.exists() else "does not exist"
        raise InputError(f"'{folder}' {problem}; the samples are a folder of .npz files")
    visible = (file for file in folder.iterdir() if not file.name.startswith("."))
    return sorted(file for file in visible if file.suffix.lower() in (".npy", ".npz"))


def read_samples(source: SampleSource, specs: Sequence[InputSpec]) -> Samples:
    """A third is held out, from all over the list. Repeats count once, so that none is in both."""
    distinct = {}
    for label, arrays in itertools.islice(_labelled(source), MOST_SAMPLES):
        try:
            feed = {name: x.copy() for name, x in fit_inputs(specs, arrays).items()}
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
        for name in (name for name, x in feed.items() if np.isnan(x).any()):
            raise InputError(f"{label}: input '{name}' has NaN")
        content = b"".join(repr(x.shape).encode() + x.tobytes() for x in feed.values())
        distinct[hashlib.sha256(content).digest()] = feed
    feeds = list(distinct.values())
    if len(feeds) < 2:
        raise InputError(
            f"at least 2 different samples are needed, to calibrate on and to judge by; found "
            f"{len(feeds)}"
        )
    count = min(max(len(feeds) // 3, 1), _MOST_HELD_OUT)
    held = range(len(feeds))[:: -(len(feeds) // count)][:count]
    return Samples([f for i, f in enumerate(feeds) if i not in held], [feeds[i] for i in held])


def _labelled(source: SampleSource) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(source, str | os.PathLike):
        yield from ((f"'{file}'", load_arrays(file)) for file in sample_files(source))
        return
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError("the samples are a folder, or an iterable of dicts from name to array")
    for number, arrays in enumerate(source):
        if not isinstance(arrays, Mapping):
            raise InputError(f"sample {number} is no dict from name to array")
        yield f"sample {number}", arrays
