"""Counts the runs of a text encoder that the self-check compares, over the manual's sentences.

The model takes [batch, tokens] integers, as `Xenova/all-MiniLM-L6-v2` does. Needs `tokenizers<1`.
"""

from __future__ import annotations

import argparse
import re
from collections import Counter
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.compiler.padding.ladder import Role, bucket_of


def sentences() -> list[str]:
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = " ".join(" ".join(page.read_text(encoding="utf-8").split()) for page in pages)
    found = list(dict.fromkeys(re.findall(r"\b[A-Z][\w ,;:'-]{15,200}\.", text)))
    return [found[index] for index in np.random.default_rng(0).permutation(len(found))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("tokenizer", help="its name on Hugging Face")
    parser.add_argument("--sentences", type=int, default=300, metavar="N")
    args = parser.parse_args()
    tokenizer, session = Tokenizer.from_pretrained(args.tokenizer), qnn_ep.session(args.model)
    runs, checks = Counter[int](), Counter[int]()
    for encoding in tokenizer.encode_batch(sentences()[: args.sentences]):
        rows = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        length = sum(encoding.attention_mask)  # Without the tokenizer's own padding.
        feed = {x.name: np.array([rows[x.name][:length]], "i8") for x in session.get_inputs()}
        session.run(None, feed)
        bucket = bucket_of(length, Role.LENGTH)[1]
        runs[bucket] += 1
        checks[bucket] += provider_of(session).state().checks - checks.total()
    for bucket in sorted(runs):
        print(f"up to {bucket} tokens: {checks[bucket]} of {runs[bucket]} runs were checked")


if __name__ == "__main__":
    main()
