"""Run the replay engine on a program, in a process of its own: `worker.py ENGINE ARGUMENT...`.

The program comes marshalled on standard input. A reduction starts hundreds of these, so this file
is run by its path and imports only what it must. The types mirror native/replay/program.h.
"""

import ctypes
import marshal
import os
import sys
from ctypes import POINTER, c_char_p, c_double, c_float, c_int32, c_size_t, c_uint8, c_uint64
from ctypes import c_uint32 as u32


def struct(**fields: type) -> type[ctypes.Structure]:
    return type("Struct", (ctypes.Structure,), {"_fields_": [*fields.items()], "types": fields})


def list_of(item: type) -> type[ctypes.Structure]:
    return struct(count=c_size_t, items=POINTER(item))


# fmt: off
Blob = struct(offset=c_uint64, size=c_uint64, checksum=c_uint64, bytes=c_char_p)
Quantization = struct(
    encoding=u32, scale=c_float, offset=c_int32, axis=c_int32, bitwidth=u32, blocks=u32,
    storage=u32, scales=u32, extra=u32,
)
Tensor = struct(
    name=c_char_p, of=u32, id=u32, version=u32, type=u32, format=u32, data_type=u32,
    dims=list_of(u32), dynamic=list_of(c_uint8), quantization=POINTER(Quantization), data=u32,
)
Param = struct(name=c_char_p, tensor=u32, data_type=u32, bits=c_uint64, text=c_char_p)
Op = struct(
    name=c_char_p, package=c_char_p, type=c_char_p, params=list_of(Param), inputs=list_of(u32),
    outputs=list_of(u32),
)
Config = struct(option=u32, value=c_uint64, custom=list_of(u32))
Buffer = struct(tensor=u32, size=u32, data=u32, expected=u32, rtol=c_double, atol=c_double)
Call = struct(
    number=u32, function=c_char_p, status=c_int32, library=u32, log=u32, backend=u32, device=u32,
    context=u32, graph=u32, profile=u32, level=u32, tensor=u32, binary=u32, name=c_char_p,
    package=list_of(c_char_p), configs=list_of(Config), op=POINTER(Op), inputs=list_of(Buffer),
    outputs=list_of(Buffer),
)
Library = struct(backend_id=u32, computes=u32)
Program = struct(
    libraries=list_of(Library), blobs=list_of(Blob), tensors=list_of(Tensor), calls=list_of(Call),
    notes=list_of(c_char_p), write_failed=u32,
)
# fmt: on


def build(kind: type, value: object) -> object:
    """`value` as a `kind`. ctypes keeps alive what a structure points to."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogateescape")
    if isinstance(value, list):
        item = vars(kind)["types"]["items"]._type_
        return kind(len(value), (item * len(value))(*[build(item, each) for each in value]))
    if not isinstance(value, dict):
        return value
    if types := vars(kind).get("types"):
        return kind(**{name: build(types[name], each) for name, each in value.items()})
    return kind(build(vars(kind)["_type_"], value))


def main() -> int:
    program = build(Program, marshal.loads(sys.stdin.buffer.read()))
    assert isinstance(program, ctypes.Structure)
    words = [os.fsencode(word) for word in sys.argv[1:]]
    replay = ctypes.CDLL(sys.argv[1]).qnn_ep_replay
    return int(replay(ctypes.byref(program), len(words), (c_char_p * len(words))(*words)))


if __name__ == "__main__":
    sys.exit(main())
