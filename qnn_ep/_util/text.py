"""Wording for messages. Names from a model stay text, wherever they are shown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_LIKE_A_TYPO = 0.65  # One letter of three may differ.


def printable(text: str) -> str:
    """With control characters, such as a terminal's escape sequences, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def spreadsheet_safe(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], shown: int) -> str:
    """The first few, and the number of the rest."""
    listed = ", ".join(names[:shown])
    return f"{listed} and {len(names) - shown:,} more" if len(names) > shown else listed


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The name that `word` is the start of, or a misspelling of. 'npu' is neither for 'cpu'."""
    from difflib import get_close_matches

    word, by_lower = word.lower(), {name.lower(): name for name in known}
    alike = [name for name in by_lower if len(word) > 3 or name[:1] == word[:1]]
    nearest = get_close_matches(word, alike, n=1, cutoff=_LIKE_A_TYPO)
    nearest += [name for name in alike if word and name.startswith(word)]
    return f"; did you mean '{by_lower[nearest[0]]}'?" if nearest else ""


def shortened(name: str, most: int = 60) -> str:
    """Exporters' names can run to hundreds of characters, and differ at their ends."""
    return name if len(name) <= most else f"...{name[3 - most :]}"
