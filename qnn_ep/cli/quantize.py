"""Write the fastest quantized form of a float model that keeps its accuracy on the NPU."""

from __future__ import annotations

import argparse

from qnn_ep.cli import diagnosis
from qnn_ep.cli.arguments import add_option_argument, user_path
from qnn_ep.cli.output import Output
from qnn_ep.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=user_path, metavar="MODEL", help="a float32 ONNX file")
    parser.add_argument(
        "--inputs",
        type=user_path,
        required=True,
        metavar="SAMPLES",
        help="a folder of .npz files with real inputs, also in subfolders; at least 2",
    )
    parser.add_argument("--out", type=user_path, required=True, help="the ONNX file to write")
    parser.add_argument("--soc", metavar="CHIP", help="the chip, such as SM8650 or '8 Gen 3'")
    parser.add_argument(
        "--min-sqnr",
        type=float,
        default=25.0,
        metavar="DB",
        help="the least signal-to-error ratio against the float model (default: 25)",
    )
    parser.add_argument(
        "--report", type=user_path, metavar="FILE.html", help="also write the findings as a page"
    )
    add_option_argument(parser)


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.tools.quantize.quantize import quantize_file

    options = dict(args.option)
    if args.soc and "soc_model" in options:
        raise InputError("give --soc or the option soc_model, not both")
    options |= {"soc_model": args.soc} if args.soc else {}
    result = quantize_file(
        args.model, args.inputs, args.out, args.min_sqnr, None, args.report, options
    )
    return diagnosis.show(result, out, ok=result.ok)
