"""A recording in memory. docs/trace-format.md describes the same things on disk."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from qnn_ep.ir.target import BACKEND_KINDS

FORMAT = "qnn-ep-trace"
VERSION = 1
TRACE_FILE = "trace.jsonl"
PARAMS_FILE = "params.bin"
C_FILE = "saver_output.c"

# For each kind of handle, the functions that create one.
CREATORS = {
    "log": ("logCreate",),
    "backend": ("backendCreate",),
    "device": ("deviceCreate",),
    "context": ("contextCreate", "contextCreateFromBinary"),
    "graph": ("graphCreate", "graphRetrieve"),
    "profile": ("profileCreate",),
}


class TensorType(IntEnum):
    INPUT = 0
    OUTPUT = 1
    INTERNAL = 3
    STATIC = 4
    NULL = 5


@dataclass(frozen=True, slots=True)
class Blob:
    """Bytes in params.bin, or with `content`, bytes that are in no file yet."""

    offset: int
    size: int
    checksum: int
    content: bytes | None = field(default=None, repr=False)

    @staticmethod
    def of(content: bytes) -> Blob:
        return Blob(0, len(content), 0, content)


@dataclass(frozen=True, slots=True)
class Quantization:
    encoding: int
    scale: float = 0.0
    offset: int = 0
    axis: int = 0
    bitwidth: int = 0
    blocks: int = 0
    storage: int = 0
    scales: Blob | None = None
    extra: Blob | None = None


@dataclass(frozen=True, slots=True)
class Tensor:
    """`of` is the call that creates it. A tensor that no call creates has its recorded `id`."""

    name: str
    type: int
    data_type: int
    dims: tuple[int, ...]
    of: int = 0
    id: int = 0
    version: int = 1
    format: int = 0
    dynamic: tuple[int, ...] = ()
    quantization: Quantization | None = None
    data: Blob | None = None


@dataclass(frozen=True, slots=True)
class Param:
    name: str
    tensor: Tensor | None = None
    data_type: int = 0
    bits: int = 0
    text: str | None = None


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    package: str
    type: str
    params: tuple[Param, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def tensors(self) -> Iterator[Tensor]:
        yield from self.inputs
        yield from (param.tensor for param in self.params if param.tensor)
        yield from self.outputs


@dataclass(frozen=True, slots=True)
class Config:
    option: int
    value: int = 0
    custom: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Buffer:
    """An input or output of a run. `expected` holds doubles; a tolerance of -1 is the default."""

    tensor: Tensor
    size: int = 0
    data: Blob | None = None
    expected: Blob | None = None
    rtol: float = 0.0
    atol: float = 0.0


@dataclass(frozen=True, slots=True)
class Call:
    """Handles are the numbers of the calls that created them. No `status`: it never returned."""

    number: int
    function: str
    status: int | None = 0
    library: int = 0
    log: int = 0
    backend: int = 0
    device: int = 0
    context: int = 0
    graph: int = 0
    profile: int = 0
    level: int = 0
    name: str | None = None
    package: tuple[str, ...] = ()
    configs: tuple[Config, ...] = ()
    tensor: Tensor | None = None
    op: Op | None = None
    binary: Blob | None = None
    inputs: tuple[Buffer, ...] = ()
    outputs: tuple[Buffer, ...] = ()

    @property
    def title(self) -> str:
        named = self.op or self.tensor
        name = named.name if named else self.name
        what = f"{self.function} {self.op.type}" if self.op else self.function
        return f"call {self.number}, {what}" + ("" if name is None else f" '{name}'")


@dataclass(frozen=True, slots=True)
class Library:
    """A recorded backend. Unless it `computes`, its statuses and outputs say nothing."""

    backend_id: int
    computes: bool
    build: str = ""
    api: tuple[int, ...] = ()

    @property
    def kind(self) -> str:
        return BACKEND_KINDS.get(self.backend_id, f"backend {self.backend_id}")


@dataclass(frozen=True, slots=True)
class Trace:
    folder: Path
    libraries: tuple[Library, ...]
    calls: tuple[Call, ...]
    sessions: tuple[Mapping[str, str], ...] = ()
    gaps: tuple[str, ...] = ()
    limit: str | None = None
    ended: bool = True
    write_failed: bool = False

    @property
    def params(self) -> Path:
        return self.folder / PARAMS_FILE

    @property
    def runs(self) -> list[Call]:
        return [call for call in self.calls if call.function == "graphExecute"]

    @property
    def in_flight(self) -> list[Call]:
        return [call for call in self.calls if call.status is None]

    def read(self, blob: Blob) -> bytes:
        if blob.content is not None:
            return blob.content
        with self.params.open("rb") as file:
            file.seek(blob.offset)
            return file.read(blob.size)

    def blobs(self) -> Iterator[Blob]:
        """Every reference to data, with repeats."""
        for call in self.calls:
            buffers = call.inputs + call.outputs
            tensors = [call.tensor, *(call.op.tensors() if call.op else ())]
            found = [call.binary, *(b.data for b in buffers), *(b.expected for b in buffers)]
            for tensor in filter(None, tensors + [buffer.tensor for buffer in buffers]):
                found.append(tensor.data)
                if tensor.quantization:
                    found += tensor.quantization.scales, tensor.quantization.extra
            yield from filter(None, found)

    def notes(self) -> list[str]:
        """The ways in which the trace falls short of what the recorded program did."""
        notes = [f"in flight when the recording ended: {call.title}" for call in self.in_flight]
        if self.write_failed:
            notes.append("the dump is incomplete: a write failed while recording (a full disk?)")
        elif not self.ended:
            notes.append("the recording was cut short: its process died, or is still running")
        if not self.calls:
            notes.append("no QNN call was recorded")
        if self.limit:
            notes.append(f"the recording ended at its limit of {self.limit}")
        return notes + [f"forwarded but not recorded: {gap}" for gap in self.gaps]
