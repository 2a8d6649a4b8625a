"""The host's CPU time for a steady run, with the NPU's work taken out. Linux only; it needs `cc`.

Beside it stand one copy of the inputs, and the CPU provider's time for the whole model.
Exits 1 if a steady run enters Python.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import qnn_ep
from qnn_ep.backend.discovery import find_backend, find_system_library
from qnn_ep.ir.source import array_value
from qnn_ep.provider.check.trust import Probe

Feed = dict[str, np.ndarray]
HERE = Path(__file__).parent
WARM_UP, RUNS = 4, 40
LAYERS, HEADS, DEPTH, TOKENS, BUFFER_ROWS, WIDTH = 16, 8, 64, 1400, 4096, 32


@dataclass
class Case:
    model: bytes
    feeds: Iterator[Feed]
    binds_caches: bool = False


def parsed(signature: str, body: str, **weights: tuple[int, ...]) -> bytes:
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model, random = (
        onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}"),
        np.random.default_rng(0),
    )
    for name, shape in weights.items():
        values = random.normal(0, 0.1, shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model.SerializeToString()


def in_turn(feeds: list[Feed]) -> Iterator[Feed]:
    """The first two shapes get exact graphs, and so come only once."""
    return itertools.chain(feeds[:2], itertools.cycle(feeds[2:] or feeds))


def encoder(path: Path, lengths: range) -> Case:
    model = onnx.load(path)
    for x in model.graph.input if len(lengths) == 1 else ():
        batch, tokens = x.type.tensor_type.shape.dim
        batch.dim_value, tokens.dim_value = 1, lengths[0]
    feeds = [{x.name: np.ones((1, n), "i8") for x in model.graph.input} for n in lengths]
    return Case(model.SerializeToString(), in_turn(feeds))


def image() -> Case:
    model = parsed(
        "(float[1,3,h,w] x) => (float[1,84,?,?] y)",
        "a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, stem) b = Relu(a) "
        "y = Conv<strides=[4,4]>(b, head)",
        stem=(16, 3, 3, 3),
        head=(84, 16, 4, 4),
    )
    sides = (480, 640), (640, 480), (640, 600), (624, 640)
    return Case(model, in_turn([{"x": np.ones((1, 3, *each), "f4")} for each in sides]))


def decoder(form: str) -> Case:
    """`form` says how the cache is kept: `concat`, `growing`, `bound` or `bound_static`."""
    is_bound, is_static = form.startswith("bound"), form == "bound_static"
    rows, total = (BUFFER_ROWS, BUFFER_ROWS) if is_static else ("rows", "total")
    caches = [f"{part}{layer}" for layer in range(LAYERS) for part in "kv"]
    inputs = [f"float[1,{HEADS},{rows},{DEPTH}] past_{name}" for name in caches]
    outputs = [f"float[1,{HEADS},?,{DEPTH}] present_{name}" for name in caches]
    body = f"""one = Constant<value_ints=[1]>() filled = ReduceSum<keepdims=0>(mask, one)
        end = Sub(filled, one) last = Cast<to=6>(end) size = Size(mask) total = Cast<to=6>(size)
        apart = Constant<value_ints=[1,{HEADS},1,{DEPTH}]>()
        joined = Constant<value_ints=[1,1,-1]>()
    """
    for n in range(LAYERS):
        body += f"q{n} = MatMul(x{n}, wq) k{n} = MatMul(x{n}, wk) v{n} = MatMul(x{n}, wv)\n"
        if form == "concat":
            body += f"""qh{n} = Reshape(q{n}, apart) kh{n} = Reshape(k{n}, apart)
                vh{n} = Reshape(v{n}, apart) present_k{n} = Concat<axis=2>(past_k{n}, kh{n})
                present_v{n} = Concat<axis=2>(past_v{n}, vh{n})
                keys{n} = Transpose<perm=[0,1,3,2]>(present_k{n}) s{n} = MatMul(qh{n}, keys{n})
                p{n} = Softmax(s{n}) o{n} = MatMul(p{n}, present_v{n}) a{n} = Reshape(o{n}, joined)
            """
        else:
            body += f"""a{n}, present_k{n}, present_v{n} = com.microsoft.GroupQueryAttention
                <num_heads={HEADS}, kv_num_heads={HEADS}>
                (q{n}, k{n}, v{n}, past_k{n}, past_v{n}, last, total)
            """
        body += f"d{n} = MatMul(a{n}, wo) x{n + 1} = Add(x{n}, d{n})\n"
    signature = f"""(float[1,1,{WIDTH}] x0, int64[1,{total}] mask, {", ".join(inputs)})
        => (float[1,1,{WIDTH}] x{LAYERS}, {", ".join(outputs)})"""
    weights = dict.fromkeys(("wq", "wk", "wv"), (WIDTH, HEADS * DEPTH))

    def feeds() -> Iterator[Feed]:
        def filled(count: int) -> Feed:
            return {f"past_{x}": np.full((1, HEADS, count, DEPTH), 0.5, "f4") for x in caches}

        buffers = filled(BUFFER_ROWS) if is_bound else {}
        for count in itertools.count(TOKENS):
            mask = np.arange(BUFFER_ROWS if is_static else count + 1)[None] <= count
            new = {"x0": np.ones((1, 1, WIDTH), "f4"), "mask": mask.astype("i8")}
            yield new | (buffers or filled(count))

    return Case(parsed(signature, body, **weights, wo=(HEADS * DEPTH, WIDTH)), feeds(), is_bound)


def idle_backend(folder: Path) -> Path:
    real = find_backend("htp")
    system, path = find_system_library(real), folder / real.name
    (folder / system.name).symlink_to(system)
    flags = "-shared", "-fPIC", f"-I{HERE.parent / 'native'}", f'-DREAL="{real}"'
    subprocess.run(["cc", *flags, HERE / "idle_npu.c", "-o", path, "-ldl"], check=True)
    return path


def run_of(session: ort.InferenceSession, case: Case, feed: Feed) -> Callable[[], object]:
    if not case.binds_caches:
        return partial(session.run, None, feed)
    binding = session.io_binding()
    binding.bind_output(session.get_outputs()[0].name)
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, value := ort.OrtValue.ortvalue_from_numpy(array))
        if name.startswith("past"):
            binding.bind_ortvalue_output(name.replace("past", "present"), value)
    return partial(session.run_with_iobinding, binding)


def microseconds(action: Callable[[], object]) -> float:
    start = time.thread_time()
    action()
    return (time.thread_time() - start) * 1e6


def enters_python(action: Callable[[], object]) -> bool:
    modules = set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals["__name__"].split(".")[0]))
    action()
    sys.setprofile(None)
    return "qnn_ep" in modules


def measure(make: Callable[[], Case], backend: Path) -> tuple[float, float, float, bool]:
    """Ours, one copy and the CPU provider, in µs; and whether a steady run enters Python."""
    last_token = ctypes.c_int32.in_dll(ctypes.CDLL(str(backend)), "last_token")

    def runs(session: ort.InferenceSession, case: Case) -> Iterator[Callable[[], object]]:
        for feed in case.feeds:
            last_token.value = int(feed["mask"].sum()) - 1 if "mask" in feed else 0
            yield run_of(session, case, feed)

    def median(actions: Iterator[Callable[[], object]]) -> float:
        return statistics.median(
            [*map(microseconds, itertools.islice(actions, WARM_UP + RUNS))][WARM_UP:]
        )

    def settings() -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return options

    case, options = make(), {"backend_path": backend, "verify": "off", "worker_process": False}
    on_npu = runs(qnn_ep.session(case.model, settings(), **options), case)
    ours, is_slow = median(on_npu), enters_python(next(on_npu))
    pairs = [(np.empty_like(x), x) for x in next(case.feeds).values()]
    copy = min(microseconds(lambda: [np.copyto(*pair) for pair in pairs]) for _ in range(4))
    case = make()
    on_cpu = ort.InferenceSession(case.model, settings(), providers=["CPUExecutionProvider"])
    return ours, copy, median(runs(on_cpu, case)), is_slow


def guard_and_copy() -> tuple[float, float]:
    """The guard's pass over an image, which an idle NPU could never earn the trust for."""
    x = np.random.default_rng(0).random((1, 3, 640, 640), "f4")
    read = partial(Probe("x").read, {"x": array_value("x", x)})
    actions = read, partial(np.copyto, np.empty_like(x), x)
    guard, copy = (min(microseconds(action) for _ in range(RUNS)) for action in actions)
    return guard, copy


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE")
    parser.add_argument("--encoder", type=Path, help="a model that takes [batch, tokens] integers")
    args = parser.parse_args()
    cases: dict[str, Callable[[], Case]] = {}
    if args.encoder:
        cases["encoder"] = partial(encoder, args.encoder, range(128, 129))
        cases["encoder_padded"] = partial(encoder, args.encoder, range(100, 120))
    cases["image_padded"] = image
    for form in ("concat", "growing", "bound", "bound_static"):
        cases[f"cache_{form}"] = partial(decoder, form)
    print(f"{'µs':20}{'ours':>10}{'one copy':>10}{'on the CPU':>12}")
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        backend = idle_backend(Path(folder))
        for name in args.names or cases:
            ours, copy, cpu, is_slow = measure(cases[name], backend)
            print(f"{name:20}{ours:10.0f}{copy:10.0f}{cpu:12.0f}", "enters Python" * is_slow)
            status |= is_slow
    print("{:20}{:10.0f}{:10.0f}".format("guard", *guard_and_copy()))
    return status


if __name__ == "__main__":
    sys.exit(main())
