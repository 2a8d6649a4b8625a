"""The arguments that the commands which take a model share."""

from __future__ import annotations

import argparse
from pathlib import Path


def user_path(text: str) -> Path:
    return Path(text.strip()).expanduser()


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not '{text}'")
    return key.strip(), value.strip()


def _dimension(text: str) -> tuple[str, int]:
    name, size = _pair(text)
    if not size.isdecimal():
        raise argparse.ArgumentTypeError(f"the size in '{text}' is not a whole number")
    return name, int(size)


def add_model_arguments(parser: argparse.ArgumentParser, *, takes_several: bool = False) -> None:
    """Adds `model` and `inputs`, and `option` and `dim`, which are lists of pairs.

    With `takes_several`, the inputs may be many, and a size is text, which may be a range.
    """
    folder = "a folder of them" if takes_several else "an ONNX test-data folder"
    size = "the size, or a range such as 1..128," if takes_several else "the size"
    folders = ", or a folder from Optimum or onnxruntime-genai" * takes_several
    parser.add_argument("model", type=user_path, metavar="MODEL", help=f"an ONNX file{folders}")
    parser.add_argument(
        "--inputs",
        type=user_path,
        metavar="X.npz",
        help=f"a .npz, a .npy or {folder} (default: seeded random inputs)",
    )
    parser.add_argument(
        "--dim",
        type=_pair if takes_several else _dimension,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help=f"{size} of a symbolic dimension; may be repeated",
    )
    add_option_argument(parser)


def add_option_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--option",
        type=_pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a provider option; may be repeated",
    )


def add_min_sqnr_argument(parser: argparse.ArgumentParser) -> None:
    text = "exit 1 if an output's signal-to-error ratio is lower (default: 0)"
    parser.add_argument("--min-sqnr", type=float, default=0.0, metavar="DB", help=text)
