"""Properties of the format, and fuzzing of its two readers."""

import json
import random
import re
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dumps import VERSION_1, Graph, make, records, run_program

from qnn_ep.errors import InputError
from qnn_ep.saver import native, reader
from qnn_ep.saver.engine import compile_program, run_engine
from qnn_ep.saver.listing import arguments_text
from qnn_ep.saver.reader import read_trace
from qnn_ep.saver.render import render
from qnn_ep.saver.trace import Blob, Op, Param, Quantization, Tensor

EXAMPLES = settings().max_examples

names = st.binary(max_size=12).map(
    lambda b: b.replace(b"\0", b"?").decode("utf-8", "surrogateescape")
)
words, signed = st.integers(0, 2**32 - 1), st.integers(-(2**31), 2**31 - 1)
scales = st.floats(width=32, allow_nan=False)


def blobs(size):
    return st.binary(min_size=size, max_size=size).map(Blob.of)


def encodings(number, **fields):
    return st.builds(Quantization, st.just(number), **fields)


# For tensors of shape (2, 6).
quantizations = st.one_of(
    st.none(),
    encodings(0, scale=scales, offset=signed),
    encodings(1, axis=signed, scales=blobs(16)),
    encodings(2, scale=scales, offset=signed, bitwidth=words),
    encodings(3, bitwidth=words, scales=blobs(8), extra=st.none() | blobs(8)),
    encodings(4, scales=blobs(32), extra=st.just(Blob.of(bytes([1, 0, 0, 0, 4, 0, 0, 0])))),
    encodings(5, blocks=st.just(3), storage=st.just(1), scales=blobs(16), extra=blobs(12)),
)
tensors = st.builds(
    Tensor,
    names,
    st.just(4),
    words,
    st.just((2, 6)),
    version=st.just(2),
    dynamic=st.sampled_from([(), (0, 1)]),
    quantization=quantizations,
    data=st.none() | st.binary(min_size=1).map(Blob.of),
)
scalars = st.one_of(
    st.builds(Param, names, data_type=st.just(0x0164), bits=st.integers(0, 2**64 - 1)),
    st.builds(Param, names, data_type=st.just(0x0008), bits=st.integers(0, 255)),
    st.builds(Param, names, data_type=st.just(0x0608), text=names),
)


def contents(trace, value):
    """`value`, with each reference to data replaced by the data."""
    if isinstance(value, Blob):
        return trace.read(value)
    if isinstance(value, tuple):
        return [contents(trace, item) for item in value]
    fields = getattr(value, "__dataclass_fields__", None)
    return {name: contents(trace, getattr(value, name)) for name in fields} if fields else value


@settings(max_examples=max(3, EXAMPLES // 8))
@given(st.lists(st.tuples(names, tensors, tensors, scalars), min_size=12, max_size=12))
def test_calls_survive_writing_replaying_and_recording(drawn):
    g = Graph()
    for index, (name, first, second, scalar) in enumerate(drawn):
        params = scalar, Param(name, replace(second, of=2 * index + 2))
        g.ops.append(Op(name, name, name, params, (replace(first, of=2 * index + 1),), ()))
    with tempfile.TemporaryDirectory() as name:
        scratch, original = Path(name), g.trace()
        written = g.write(scratch / "written")
        assert contents(written, written.calls) == contents(original, original.calls)
        environment = {"QNN_EP_RECORD_BACKEND": "none", "QNN_EP_RECORD_DIR": str(scratch / "again")}
        for program in (None, compile_program(written.folder / "saver_output.c", scratch)):
            assert run_engine(
                written, [native.recorder_path()], program=program, environment=environment
            ).ok
            again = read_trace(scratch / "again", check_data=True)
            assert contents(again, again.calls[: len(written.calls)]) == contents(
                written, written.calls
            )


def test_the_checksum_is_xxh64():
    assert native.checksum(b"") == 0xEF46DB3751D8E999
    assert native.checksum(b"abc") == 0x44BC2CF5AD770999
    assert native.checksum(b"Nobody inspects the spammish repetition") == 0xFBCEA83C8A378BF1


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def test_a_trace_cut_anywhere_is_read_up_to_there(copy):
    whole = (copy / "trace.jsonl").read_bytes()
    calls = [call.function for call in read_trace(copy).calls]
    for length in range(whole.index(b"\n") + 1, len(whole), 23):
        (copy / "trace.jsonl").write_bytes(whole[:length])
        trace = read_trace(copy)
        entered = whole[: whole.rindex(b"\n", 0, length)].count(b'{"enter"')
        assert ([call.function for call in trace.calls], trace.ended) == (calls[:entered], False)


ODD_VALUES = [
    None, True, -1, 0, 1, 2, 7, 2**31, 2**32, 2**64, 10**400, 0.5, float("nan"), "", "x", "\0",
    "\ud800", "graphFinalize", [], [[]], [0, 0, "0" * 16], [2**63, 2**63, "0" * 16], {}, {"of": 1},
]  # fmt: skip


def mutate(rng, value):
    """Change one thing, somewhere within `value`."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.85:
        mutate(rng, value[key])
    elif rng.random() < 0.25:
        del value[key]
    else:
        value[key] = rng.choice(ODD_VALUES)


def test_a_mutated_trace_is_refused_or_usable(copy):
    rng, refused, rounds = random.Random(0), 0, 40 * EXAMPLES
    for attempt in range(rounds):
        lines = records(VERSION_1)
        if attempt % 4:
            mutate(rng, lines)
        text = bytearray("".join(json.dumps(line) + "\n" for line in lines).encode())
        if attempt % 4 == 0:
            text[rng.randrange(len(text))] = rng.randrange(256)
        (copy / "trace.jsonl").write_bytes(text)
        try:
            trace = read_trace(copy, check_data=True)
        except InputError:
            refused += 1
            continue
        assert all(isinstance(arguments_text(trace, call), str) for call in trace.calls)
        render(trace)
    assert rounds / 2 < refused < rounds


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"[" * 1_000_000, "nested too deeply"),
        (b'{"gap":' + b"[" * 50 + b"]" * 50 + b"}", "not a C string"),
        (b" " * (reader.MAX_LINE_BYTES + 1), "longer than the limit"),
        (b'{"leave":' + b"9" * 100_000 + b"}", "not JSON"),
        (b'{"leave":999,"status":0}', "not an earlier call"),
    ],
    ids=["deep", "nested", "long", "digits", "dangling"],
)
def test_limits_are_enforced_quickly(copy, line, message):
    with (copy / "trace.jsonl").open("ab") as file:
        file.write(line + b"\n")
    started = time.process_time()
    with pytest.raises(InputError, match=message):
        read_trace(copy)
    assert time.process_time() - started < 2


def test_a_huge_trace_is_refused_unread(copy):
    with (copy / "trace.jsonl").open("r+b") as file:
        file.truncate(reader.MAX_TRACE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read_trace(copy)


def test_a_later_version_is_named(copy):
    path = copy / "trace.jsonl"
    path.write_text(path.read_text().replace('"version":1', '"version":2,"new":0', 1))
    with pytest.raises(InputError, match="format version 2"):
        read_trace(copy)


@pytest.mark.parametrize(
    "command", [["replay"], ["replay", "--c"], ["show"], ["render"]], ids=" ".join
)
def test_damaged_data_gives_exit_2(cli, copy, command):
    params, trace = copy / "params.bin", copy / "trace.jsonl"
    data = params.read_bytes()
    for damaged, message in (
        (data[:-1], "too short"),
        (bytes([data[0] ^ 1]) + data[1:], "wrong checksum"),
    ):
        params.write_bytes(damaged)
        done = cli(*command, copy)
        assert (done.status, message in done.err) == (2, True)
    params.write_bytes(data)
    trace.write_text(trace.read_text().replace('"data":[0,', f'"data":[{2**64 - 1},', 1))
    assert cli(*command, copy).status == 2


def test_the_c_program_refuses_exactly_the_params_that_python_refuses(copy, monkeypatch):
    render(read_trace(copy))
    program = make(copy, "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    rng, original, verdicts = random.Random(0), (copy / "params.bin").read_bytes(), set()
    for _ in range(6 * EXAMPLES):
        data, place = bytearray(original), rng.randrange(len(original))
        match rng.randrange(4):
            case 0:
                data[place] ^= 1 << rng.randrange(8)
            case 1:
                del data[place:]
            case 2:
                data[place:place] = rng.randbytes(rng.randrange(1, 40))
            case 3:
                data += rng.randbytes(place)
        (copy / "params.bin").write_bytes(data)
        try:
            read_trace(copy, check_data=True)
            wanted = "cannot use"  # The data passed, so it went on to the library.
        except InputError as error:
            wanted = "too short" if "too short" in str(error) else "wrong checksum"
        done = run_program(program, "no-such-library")
        assert done.returncode == 2, done.stderr
        assert ("cannot use" in done.stderr) == (wanted == "cannot use"), done.stderr
        verdicts.add(wanted)
    assert len(verdicts) == 3


@pytest.mark.parametrize(
    "blob", [f".offset = {2**64 - 8:#x}u, .size = 16", f".offset = 8, .size = {2**64 - 1:#x}u"]
)
def test_the_c_program_refuses_an_offset_out_of_range(copy, htp, blob):
    source = render(read_trace(copy))[-1]
    source.write_text(re.sub(r"\.offset = 0, \.size = \d+", blob, source.read_text(), count=1))
    done = run_program(make(copy), htp)
    assert (done.returncode, "too short" in done.stderr) == (2, True)
