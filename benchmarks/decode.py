"""Decode greedily beside the CPU provider, and print what differs and what it costs.

The model has the input names of Optimum and onnxruntime-genai. Both providers get the CPU's
tokens, and each keeps its own cache. Exits 1 if the NPU picks another token without a near tie.
"""

from __future__ import annotations

import argparse
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil
from compare import family_mib

import qnn_ep
from qnn_ep.ir.sqnr import sqnr

NEAR_TIE = 0.1  # Of the logits' standard deviation.
SAMPLING_SECONDS = 0.2
PAST, PRESENT = "past_key_values", "present"


class Decoder:
    def __init__(self, session: ort.InferenceSession, head_size: int) -> None:
        self._session, self._length = session, 0
        self._cache = {
            x.name: np.zeros((1, x.shape[1], 0, head_size), "f2" if "16" in x.type else "f4")
            for x in session.get_inputs()
            if x.name.startswith(PAST)
        }

    def next_logits(self, tokens: Sequence[int]) -> np.ndarray:
        positions = np.arange(self._length, self._length + len(tokens))[None]
        self._length += len(tokens)
        known = self._cache | {
            "input_ids": np.array([tokens]),
            "position_ids": positions,
            "attention_mask": np.ones((1, self._length), np.int64),
        }
        feed = {x.name: known[x.name] for x in self._session.get_inputs()}
        wanted = [name.replace(PAST, PRESENT) for name in self._cache]
        *caches, logits = self._session.run([*wanted, "logits"], feed)
        self._cache = dict(zip(self._cache, caches, strict=True))
        return logits[0, -1]


def watch_memory(samples: list[float]) -> None:
    while True:
        samples.append(family_mib(psutil.Process()))
        time.sleep(SAMPLING_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("prompt", type=int, nargs="+", metavar="TOKEN")
    parser.add_argument("--steps", type=int, default=20, help="runs after the prompt's")
    parser.add_argument("--head-size", type=int, default=64)
    args = parser.parse_args()
    memory: list[float] = []
    threading.Thread(target=watch_memory, args=(memory,), daemon=True).start()
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = qnn_ep.session(args.model, settings)
    reference = ort.InferenceSession(args.model, providers=["CPUExecutionProvider"])
    npu, cpu = Decoder(session, args.head_size), Decoder(reference, args.head_size)
    tokens, figures, gaps = args.prompt, [], []
    for step in range(args.steps + 1):
        expected, actual = cpu.next_logits(tokens), npu.next_logits(tokens)
        wanted, picked = int(expected.argmax()), int(actual.argmax())
        figures.append(sqnr(expected, actual))
        if picked != wanted:
            gaps.append(float((expected[wanted] - expected[picked]) / expected.std()))
        print(f"{step:4}: token {picked}, the CPU's {wanted}; {figures[-1]:.1f} dB", flush=True)
        tokens = [wanted]
    graphs = qnn_ep.state()[0].compilations
    print(f"{graphs} graphs, {min(figures):.1f} dB at worst, {max(memory):.0f} MiB at most")
    print(f"other tokens: {len(gaps)}, behind by {max(gaps, default=0):.3f} deviations at most")
    sys.exit(max(gaps, default=0) > NEAR_TIE)


if __name__ == "__main__":
    main()
