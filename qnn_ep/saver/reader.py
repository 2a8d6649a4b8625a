"""Read trace.jsonl, refusing all that the format does not allow."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from qnn_ep.errors import InputError
from qnn_ep.saver import native
from qnn_ep.saver.fields import INT32, UINT64, Fields, Malformed, as_blob, as_text
from qnn_ep.saver.trace import (
    C_FILE,
    CREATORS,
    FORMAT,
    TRACE_FILE,
    VERSION,
    Buffer,
    Call,
    Config,
    Library,
    Op,
    Param,
    Quantization,
    Tensor,
    Trace,
)

MAX_TRACE_BYTES = 2**30
MAX_LINE_BYTES = 2**24
MAX_CALLS = 2_000_000
MAX_ITEMS = 2**16
MAX_RANK = 64

# The recorded functions, and the members that each may have.
FUNCTIONS = {
    "logCreate": "level",
    "logSetLogLevel": "log level",
    "logFree": "log",
    "backendCreate": "log configs",
    "backendSetConfig": "backend configs",
    "backendRegisterOpPackage": "backend package",
    "backendValidateOpConfig": "backend op",
    "backendFree": "backend",
    "deviceCreate": "log configs",
    "deviceSetConfig": "device configs",
    "deviceFree": "device",
    "profileCreate": "backend level",
    "profileSetConfig": "profile configs",
    "profileFree": "profile",
    "contextCreate": "backend device configs",
    "contextCreateFromBinary": "backend device profile configs binary",
    "contextSetConfig": "context configs",
    "contextGetBinarySize": "context",
    "contextGetBinary": "context",
    "contextFree": "context profile",
    "graphCreate": "context name configs",
    "graphRetrieve": "context name",
    "graphSetConfig": "graph configs",
    "graphAddNode": "graph op",
    "graphFinalize": "graph profile",
    "graphExecute": "graph profile inputs outputs",
    "tensorCreateContextTensor": "context tensor",
    "tensorCreateGraphTensor": "graph tensor",
}


class _Reader:
    def __init__(self) -> None:
        self.libraries: list[Library] = []
        self.calls: list[Call] = []
        self.sessions: list[dict[str, str]] = []
        self.gaps: list[str] = []
        self.limit: str | None = None
        self.ended = False

    def add(self, record: Fields) -> None:
        self.ended = False
        if "enter" in record:
            self._enter(record)
        elif "leave" in record:
            self._leave(record)
        elif "expect" in record:
            self._expect(record)
        elif "library" in record:
            if record.integer("library") != len(self.libraries):
                raise Malformed("libraries are not numbered in order")
            identity = record.integer("backend_id"), record.flag("computes"), record.text("build")
            self.libraries.append(Library(*identity, record.integers("api", 3)))
        elif "session" in record:
            options = record.take("session")
            if not isinstance(options, dict):
                raise Malformed("a session's options are not an object")
            self.sessions.append(
                {as_text(k, "an option"): as_text(v, "an option") for k, v in options.items()}
            )
        elif "gap" in record:
            self.gaps.append(record.text("gap"))
        elif "limit" in record:
            self.limit = record.text("limit")
        elif "end" in record:
            self.ended = record.flag("end")
        else:
            raise Malformed("the record is of no known kind")

    def _earlier(self, number: int) -> Call:
        if not 1 <= number <= len(self.calls):
            raise Malformed(f"call {number} is not an earlier call")
        return self.calls[number - 1]

    def _enter(self, record: Fields) -> None:
        number, function = record.integer("enter"), record.text("function")
        library = record.integer("library")
        if number != len(self.calls) + 1:
            raise Malformed(f"call {number} follows call {len(self.calls)}")
        if number > MAX_CALLS:
            raise Malformed(f"there are more than {MAX_CALLS} calls")
        if function not in FUNCTIONS:
            raise Malformed(f"{function[:40]!r} is not a function that is recorded")
        if library >= len(self.libraries):
            raise Malformed(f"there is no library {library}")
        members = {
            key: self._member(record, key, number, library) for key in FUNCTIONS[function].split()
        }
        self.calls.append(Call(number, function, None, library, **members))

    def _member(self, record: Fields, key: str, number: int, library: int) -> Any:
        match key:
            case "level":
                return record.integer(key)
            case "name":
                return record.text(key)
            case "binary":
                return record.blob(key)
            case "configs":
                return tuple(map(self._config, record.items(key, MAX_ITEMS)))
            case "op":
                return self._op(record.take(key))
            case "tensor":
                with Fields(record.take(key), "a tensor") as fields:
                    return self._described(fields, of=number)
            case "inputs" | "outputs":
                return tuple(map(self._buffer, record.items(key, MAX_ITEMS)))
            case "package":
                package = tuple(as_text(item, key) for item in record.items(key, 3))
                if len(package) != 3:
                    raise Malformed("an op package needs a path, a symbol and a target")
                return package
        if handle := record.integer(key):
            creator = self._earlier(handle)
            if creator.function not in CREATORS[key] or creator.library != library:
                raise Malformed(f"call {handle} does not create a {key} on this backend")
        return handle

    def _leave(self, record: Fields) -> None:
        call = self._earlier(record.integer("leave"))
        if call.status is not None:
            raise Malformed(f"call {call.number} returns twice")
        status, outputs = record.integer("status", range(2**16)), call.outputs
        if "outputs" in record:
            results = [as_blob(item, "an output") for item in record.items("outputs", MAX_ITEMS)]
            if len(results) != len(outputs):
                raise Malformed(
                    f"call {call.number} has {len(outputs)} outputs, not {len(results)}"
                )
            outputs = tuple(replace(o, data=r) for o, r in zip(outputs, results, strict=True))
            if any(o.data and o.data.size > o.size for o in outputs):
                raise Malformed("an output is larger than its buffer")
        self.calls[call.number - 1] = replace(call, status=status, outputs=outputs)

    def _expect(self, record: Fields) -> None:
        call = self._earlier(record.integer("expect"))
        index, values = record.integer("output"), record.blob("values")
        if index >= len(call.outputs) or values is None:
            raise Malformed(f"no values are given for an output of call {call.number}")
        outputs = list(call.outputs)
        outputs[index] = replace(
            outputs[index], expected=values, rtol=record.real("rtol"), atol=record.real("atol")
        )
        self.calls[call.number - 1] = replace(call, outputs=tuple(outputs))

    def _config(self, value: object) -> Config:
        with Fields(value, "a config") as fields:
            return Config(
                fields.integer("option"),
                fields.integer("value", UINT64),
                fields.integers("custom", 64),
            )

    def _op(self, value: object) -> Op:
        with Fields(value, "an op") as fields:
            return Op(
                fields.text("name"),
                fields.text("package"),
                fields.text("type"),
                tuple(map(self._param, fields.items("params", MAX_ITEMS))),
                tuple(map(self._operand, fields.items("inputs", MAX_ITEMS))),
                tuple(map(self._operand, fields.items("outputs", MAX_ITEMS))),
            )

    def _param(self, value: object) -> Param:
        with Fields(value, "a parameter") as fields:
            name = fields.text("name")
            if "tensor" in fields:
                return Param(name, self._operand(fields.take("tensor")))
            text = fields.text("text") if "text" in fields else None
            return Param(
                name, None, fields.integer("data_type"), fields.integer("bits", UINT64), text
            )

    def _buffer(self, value: object) -> Buffer:
        with Fields(value, "a buffer") as fields:
            buffer = Buffer(
                self._operand(fields.take("tensor")), fields.integer("size"), fields.blob("data")
            )
        if buffer.data and buffer.data.size != buffer.size:
            raise Malformed("an input's data is not the size of its buffer")
        return buffer

    def _operand(self, value: object) -> Tensor:
        with Fields(value, "a tensor") as fields:
            if "of" not in fields:
                return self._described(fields, recorded_id=fields.integer("id"))
            of = fields.integer("of")
            created = self._earlier(of).tensor
            if created is None:
                raise Malformed(f"call {of} does not create a tensor")
            data = fields.blob("data") or created.data
            tensor = self._described(fields, of=of) if "name" in fields else created
            return tensor if tensor.data is data else replace(tensor, data=data)

    def _described(self, fields: Fields, *, of: int = 0, recorded_id: int = 0) -> Tensor:
        tensor = Tensor(
            fields.text("name"),
            fields.integer("type"),
            fields.integer("data_type"),
            fields.integers("dims", MAX_RANK),
            of,
            recorded_id,
            fields.integer("version"),
            fields.integer("format"),
            fields.integers("dynamic", MAX_RANK, range(256)),
            self._quantization(fields.take("quantization")) if "quantization" in fields else None,
            fields.blob("data"),
        )
        if tensor.dynamic and len(tensor.dynamic) != len(tensor.dims):
            raise Malformed("dynamic does not have one flag for each dimension")
        return tensor

    def _quantization(self, value: object) -> Quantization:
        with Fields(value, "a quantization") as fields:
            return Quantization(
                fields.integer("encoding"),
                fields.real("scale", "f"),
                fields.integer("offset", INT32),
                fields.integer("axis", INT32),
                fields.integer("bitwidth"),
                fields.integer("blocks"),
                fields.integer("storage"),
                fields.blob("scales"),
                fields.blob("extra"),
            )


def _whole_lines(path: Path) -> Iterator[bytes]:
    """A last line without its newline was torn by a crash, and is dropped."""
    if path.stat().st_size > MAX_TRACE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TRACE_BYTES} bytes")
    with path.open("rb") as file:
        while (line := file.readline(MAX_LINE_BYTES + 1)).endswith(b"\n"):
            yield line
    if len(line) > MAX_LINE_BYTES:
        raise InputError(f"{path} has a line longer than the limit of {MAX_LINE_BYTES} bytes")


def _parse(line: bytes) -> Fields:
    try:
        return Fields(json.loads(line.decode("utf-8", "surrogateescape")), "the record")
    except RecursionError:
        raise Malformed("the record is nested too deeply") from None
    except ValueError:
        raise Malformed("it is not JSON") from None


def _read(path: Path) -> Trace:
    reader, lines, line_number = _Reader(), _whole_lines(path), 1
    try:
        with _parse(next(lines, b"{}")) as header:
            if header.take("format") != FORMAT:
                raise Malformed("it does not begin like a trace")
            if (version := header.integer("version")) != VERSION:
                raise InputError(
                    f"{path} has format version {version}, and this qnn-ep reads version {VERSION}"
                )
            write_failed = header.flag("write_failed")
        for line in lines:
            line_number += 1
            with _parse(line) as record:
                reader.add(record)
    except Malformed as error:
        raise InputError(f"{path} is damaged at line {line_number}: {error}") from None
    return Trace(
        path.parent,
        tuple(reader.libraries),
        tuple(reader.calls),
        tuple(reader.sessions),
        tuple(reader.gaps),
        reader.limit,
        reader.ended,
        write_failed,
    )


def dump_folder(path: Path | str) -> Path:
    """The folder that `path` means: people also name a file in it."""
    path = Path(path).expanduser()
    if path.is_file() and path.name in (TRACE_FILE, C_FILE):
        return path.parent
    if not path.is_dir():
        raise InputError(
            f"{path} is not the folder of a dump" if path.exists() else f"{path} does not exist"
        )
    return path


def read_trace(folder: Path | str, *, check_data: bool = False) -> Trace:
    """The dump in `folder`. All references lie within params.bin; `check_data` also reads them."""
    path = dump_folder(folder) / TRACE_FILE
    if not path.is_file():
        problem = f"{path.parent} holds no {TRACE_FILE}"
        if path.with_name(C_FILE).is_file():
            problem += (
                f". `qnn-ep replay --c` compiles its {C_FILE} and runs it as a program,"
                " and with `--record NEW_DIR` converts a dump by Qualcomm's Saver"
            )
        raise InputError(problem)
    try:
        trace = _read(path)
        _check_params(trace, check_data)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    return trace


def _check_params(trace: Trace, check_data: bool) -> None:
    if trace.params.exists() and not trace.params.is_file():
        raise InputError(f"{trace.params} is not a file")
    available = trace.params.stat().st_size
    blobs = dict.fromkeys(trace.blobs())
    for blob in blobs:
        if blob.offset + blob.size > available:
            raise InputError(
                f"{trace.params} is too short: it has {available} bytes,"
                f" and the dump needs {blob.size} at offset {blob.offset}"
            )
    if sum(blob.size for blob in blobs) > available:  # Or a small dump could fill the memory.
        raise InputError(f"{trace.folder} is damaged: the pieces of its data overlap")
    for blob in blobs if check_data else ():
        if native.checksum(trace.read(blob)) != blob.checksum:
            raise InputError(
                f"{trace.params} is damaged: wrong checksum"
                f" for the {blob.size} bytes at offset {blob.offset}"
            )
