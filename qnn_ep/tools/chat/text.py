"""Cuts the user's text into prompts, and gives each its role."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qnn_ep._util.files import check_readable
from qnn_ep.errors import InputError
from qnn_ep.ir.tensor import Array

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_LEAST_PROMPTS, _MOST_PROMPTS = 6, 24  # Of each six, four calibrate, one chooses and one judges.
_LEAST_TOKENS, _MOST_TOKENS = 16, 512  # In a prompt.
_CHARACTERS = 6  # Enough for one token, in most text.
_TEMPLATES = ("chat_template.jinja", "tokenizer_config.json")


class Prompts(NamedTuple):
    """Each is [prompts, tokens]. No two share any text."""

    calibrating: Array
    choosing: Array  # Which weights get 8 bits.
    judging: Array


def read_prompts(path: Path, folder: Path, longest: int) -> Prompts:
    """They are spread evenly over the text, and start as the folder's tokenizer starts one."""
    check_readable(path, "text")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"'{path}' is not text in UTF-8: {error}") from None
    tokenizer, most = _tokenizer(folder), min(_MOST_TOKENS, longest)
    span = most * _CHARACTERS
    count = min(max(len(text) // span, _LEAST_PROMPTS), _MOST_PROMPTS)
    step = len(text) // count
    rows = [tokenizer.encode(text[n * step :][: min(step, 2 * span)]).ids for n in range(count)]
    length = min(most, int(np.median([len(row) for row in rows])))
    if length < min(_LEAST_TOKENS, longest):
        raise InputError(
            f"'{path}' has only {sum(map(len, rows)):,} tokens; give at least "
            f"{_LEAST_PROMPTS * _LEAST_TOKENS}, and better {_MOST_PROMPTS * _MOST_TOKENS:,}"
        )
    # The shorter ones go on with their own beginning.
    prompts, roles = np.array([np.resize(row or [0], length) for row in rows]), np.arange(count) % 6
    calibrating = prompts[(roles != 1) & (roles != 4)]
    _add_markers(calibrating[::2], _markers(tokenizer, folder))
    return Prompts(calibrating, prompts[roles == 1], prompts[roles == 4])


def _tokenizer(folder: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    check_readable(path := folder / "tokenizer.json", "tokenizer")
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"'{path}' is no tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _markers(tokenizer: Tokenizer, folder: Path) -> list[int]:
    """The special tokens with which a chat's turns are marked."""
    templates = [folder / name for name in _TEMPLATES if (folder / name).is_file()]
    template = templates[0].read_text("utf-8", "replace") if templates else ""
    added = tokenizer.get_added_tokens_decoder()
    return [number for number, token in added.items() if token.content in template]


def _add_markers(prompts: Array, markers: list[int]) -> None:
    """Plain text has none of them, yet they often give the largest activations."""
    random = np.random.default_rng(0)
    for number, prompt in enumerate(prompts if markers else ()):
        places = random.choice(len(prompt), len(prompt) // 64 + 1)
        prompt[places] = random.choice(markers, len(places))
        prompt[0] = markers[number % len(markers)]
