"""Build a small CNN, run it on HTP, check it, record it, and replay the C file."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import qnn_ep
from qnn_ep._util.scratch import scratch_folder
from qnn_ep.cli.arguments import user_path
from qnn_ep.cli.output import Output
from qnn_ep.cli.run import placement_of, print_placement
from qnn_ep.options import Options
from qnn_ep.saver.replay import replay
from qnn_ep.tools.measure.accuracy import compare
from qnn_ep.tools.measure.runners import Cpu, Npu
from qnn_ep.tools.model.files import output_file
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
    from qnn_ep.tools.model.editing import model_from_text

    rng = np.random.default_rng(0)
    drawn = {name: rng.standard_normal(shape) for name, shape in _WEIGHTS.items()}
    return model_from_text(
        _MODEL, {n: np.asarray(x / np.sqrt(x[0].size), "f4") for n, x in drawn.items()}
    )


def run(args: argparse.Namespace, out: Output) -> int:
    with scratch_folder() as scratch:
        return _demonstrate(args.out or scratch, out)


def _demonstrate(folder: Path, out: Output) -> int:
    model, dump = folder / "model.onnx", folder / "dump"
    with output_file(model) as partial:
        partial.write_bytes(build_model())
    with out.progress("Running a small CNN on HTP, and recording it"), qnn_ep.record(dump):
        npu = Npu(model, Options(backend_type="htp"))
        sqnr_db = compare(Cpu(model), npu, [draw_inputs(input_specs(npu.session))]).worst_db
        placement = placement_of(npu)
        del npu  # A dump ends with the calls that free the session.
    print_placement(placement, out)
    out.line(f"Against the CPU provider: {sqnr_db:.1f} dB SQNR")

    with out.progress("Building and running saver_output.c"):
        outcome = replay(dump, compiled=True)
    out.line(f"Replay: {outcome.summary}")
    ok = outcome.ok and not placement.refusals and sqnr_db >= _LEAST_SQNR_DB
    out.line("Demo passed" if ok else "Demo FAILED")
    details = {"sqnr_db": sqnr_db, "replay": outcome.as_dict()}
    out.result({"ok": ok, **placement.as_dict(), **details})
    return int(not ok)
