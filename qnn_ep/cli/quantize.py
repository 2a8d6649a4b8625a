"""Write the fastest accurate quantized form of a float model, or of a chat model's folder."""

from __future__ import annotations

import argparse

from qnn_ep.cli import diagnosis
from qnn_ep.cli.arguments import add_option_argument, user_path
from qnn_ep.cli.output import Output
from qnn_ep.errors import InputError

_FOR_FILES = ("inputs", "min_sqnr", "report", "option")
_FOR_FOLDERS = ("text", "weights", "max_kl")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=user_path,
        metavar="MODEL",
        help="a float32 ONNX file, or a float folder from onnxruntime-genai's model builder",
    )
    parser.add_argument("--out", type=user_path, required=True, help="the file or folder to write")
    parser.add_argument("--soc", metavar="CHIP", help="the chip, such as SM8650 or '8 Gen 3'")
    file = parser.add_argument_group("for an ONNX file")
    file.add_argument(
        "--inputs",
        type=user_path,
        metavar="SAMPLES",
        help="a folder of .npz files with real inputs, also in subfolders; at least 2",
    )
    file.add_argument(
        "--min-sqnr",
        type=float,
        metavar="DB",
        help="the least signal-to-error ratio against the float model (default: 25)",
    )
    file.add_argument(
        "--report", type=user_path, metavar="FILE.html", help="also write the findings as a page"
    )
    add_option_argument(parser)
    folder = parser.add_argument_group("for a chat model's folder, whose form suits every chip")
    folder.add_argument(
        "--text", type=user_path, metavar="FILE", help="text like what the model will read"
    )
    folder.add_argument(
        "--weights",
        type=int,
        choices=(4, 8),
        help="bits of the weights (default: 4, and 8 for those that need them)",
    )
    folder.add_argument(
        "--max-kl",
        type=float,
        metavar="NATS",
        help="the most KL divergence from the float model (default: 0.15)",
    )


def run(args: argparse.Namespace, out: Output) -> int:
    is_folder = args.model.is_dir() or (args.text and not args.model.exists())
    kind = "a chat model's folder" if is_folder else "an ONNX file"
    own, others = (_FOR_FOLDERS, _FOR_FILES) if is_folder else (_FOR_FILES, _FOR_FOLDERS)
    for name in (name for name in others if getattr(args, name) not in (None, [])):
        raise InputError(f"--{name.replace('_', '-')} does not go with {kind}")
    if getattr(args, own[0]) is None:
        raise InputError(f"{kind} needs --{own[0]}")
    return _folder(args, out) if is_folder else _file(args, out)


def _folder(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.tools.chat.quantize import DEFAULT_MAX_KL, quantize_folder

    limit = DEFAULT_MAX_KL if args.max_kl is None else args.max_kl
    result = quantize_folder(args.model, args.text, args.out, args.weights or 4, limit)
    return diagnosis.show(result, out, ok=result.ok)


def _file(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.tools.quantize.quantize import DEFAULT_FLOOR_DB, quantize_file

    options = dict(args.option)
    if args.soc and "soc_model" in options:
        raise InputError("give --soc or the option soc_model, not both")
    options |= {"soc_model": args.soc} if args.soc else {}
    floor = DEFAULT_FLOOR_DB if args.min_sqnr is None else args.min_sqnr
    result = quantize_file(args.model, args.inputs, args.out, floor, None, args.report, options)
    return diagnosis.show(result, out, ok=result.ok)
