"""What goes into a compilation, and what comes out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from qnn_ep.backend.program import Estimated
from qnn_ep.compiler.padding.host import HOST_NODES
from qnn_ep.options import Options
from qnn_ep.tools.deploy.sizes import Sizes
from qnn_ep.tools.deploy.tuning import Tuning
from qnn_ep.tools.model.files import EditedModel
from qnn_ep.tools.model.samples import Samples


@dataclass(frozen=True, slots=True)
class Compiled:
    files: tuple[Path, ...]  # The model, then the files that must stay beside it.
    soc_model: int
    partitions: int
    backend_nodes: int
    cpu_nodes: Mapping[str, str]  # With reasons; not those that pad, cut and guard.
    checked_on: str | None = None  # None unless every partition passed the self-check.
    repairs: tuple[str, ...] = ()
    tuning: Tuning | None = None
    others: tuple[Compiled, ...] = ()  # The further models, if one call wrote several.
    sizes: Mapping[str, str] = field(default_factory=dict)  # For each symbolic dimension.
    samples: int = 0  # How many it was checked on.
    guarded: tuple[str, ...] = ()  # The nodes whose overflow fails a run.
    stock_sqnr_db: float | None = None  # On Qualcomm's provider. None if it did not run there.
    notes: tuple[str, ...] = ()
    manifest: Path | None = None
    estimate: Estimated | None = None  # Of one run. Only the emulator makes it.
    token_step: Estimated | None = None  # Of one token, in the first result for a chat model.


def total_of(parts: Sequence[Estimated | None]) -> Estimated | None:
    known = [astuple(part) for part in parts if part]
    if not known or len(known) < len(parts):
        return None
    cycles, uncosted, floors, socs = zip(*known, strict=True)
    return Estimated(sum(cycles), sum(uncosted), sum(floors), socs[0])


class ModelToCompile(NamedTuple):
    """One model at one set of sizes."""

    source: Path
    out: Path
    dims: Mapping[str, int]
    samples: Samples  # Without any, it is checked on seeded values.
    files: Sequence[Path]  # The model's. What is written is no more readable than they are.
    also_read: Sequence[Path]  # Other files that must not be written over.
    has_external_data: bool
    edited: EditedModel | None = None  # Compiled in the model's place.
    sizes: Sizes | None = None
    notes: tuple[str, ...] = ()
    is_seeded: bool = False  # Its samples were made up.
    is_padded: bool = False
    unpadded: Mapping[str, str] = {}  # See `Ranged`.
    guarded: tuple[str, ...] = ()

    @property
    def has_host_nodes(self) -> bool:
        return self.is_padded or bool(self.guarded)

    def options(self, given: Options) -> Options:
        return replace(
            given, cpu_nodes=(*given.cpu_nodes, *[f"{HOST_NODES}*"] * self.has_host_nodes)
        )


class Packaging(NamedTuple):
    embed: bool
    allow_cpu: bool
    share_weights: bool
