"""Build a small CNN, run it on HTP, check it, record it, and replay the C file."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np

import qnn_ep
from qnn_ep._util.files import atomic_write
from qnn_ep.cli.arguments import user_path
from qnn_ep.cli.output import Output
from qnn_ep.cli.run import describe_placement, print_placement
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.saver.replay import replay
from qnn_ep.tools.measure import trial
from qnn_ep.tools.model.inputs import draw_inputs, input_specs

_LEAST_SQNR_DB = 40.0
_MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
demo (float[1, 3, 32, 32] image) => (float[1, 10] probabilities) {
    [stem] a = Conv <pads = [1, 1, 1, 1]> (image, stem_weight)
    [stem_relu] b = Relu (a)
    [pool] c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    [block] d = Conv <pads = [1, 1, 1, 1]> (c, block_weight)
    [shortcut] e = Add (d, c)
    [block_relu] f = Relu (e)
    [average] g = GlobalAveragePool (f)
    [flatten] h = Flatten (g)
    [head] logits = Gemm <transB = 1> (h, head_weight)
    [softmax] probabilities = Softmax (logits)
}
"""
_WEIGHTS = {"stem_weight": (16, 3, 3, 3), "block_weight": (16, 16, 3, 3), "head_weight": (10, 16)}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=user_path, metavar="DIR", help="keep model.onnx and the dump in this folder"
    )


def build_model() -> bytes:
    import onnx

    model, rng = onnx.parser.parse_model(_MODEL), np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        weight = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype("f4"), name))
    return bytes(model.SerializeToString())


def run(args: argparse.Namespace, out: Output) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        return _demonstrate(args.out or Path(scratch), out)


def _demonstrate(folder: Path, out: Output) -> int:
    model, dump = folder / "model.onnx", folder / "dump"
    with atomic_write(model) as partial:
        partial.write_bytes(build_model())
    with out.progress("Running a small CNN on HTP, and recording it"), qnn_ep.record(dump):
        session = qnn_ep.session(model, backend_type="htp")
        feed = draw_inputs(input_specs(session))
        outputs, _ = trial.timed_run(session, feed)
        placement = trial.placement_of(session)
        del session
    (error,) = trial.deviations(trial.timed_run(cpu_session(model), feed)[0], outputs)
    print_placement(placement, out)
    out.line(f"Against the CPU provider: {error.sqnr_db:.1f} dB SQNR")

    with out.progress("Building and running saver_output.c"):
        outcome = replay(dump, compiled=True)
    out.line(f"Replay: {outcome.summary}")
    ok = outcome.ok and not placement.refusals and error.sqnr_db >= _LEAST_SQNR_DB
    out.line("Demo passed" if ok else "Demo FAILED")
    details = {"sqnr_db": error.sqnr_db, "replay": outcome.as_dict()}
    out.result({"ok": ok, **describe_placement(placement), **details})
    return int(not ok)
