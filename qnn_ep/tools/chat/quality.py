"""How far a quantized decoder's predictions are from the float one's, on the CPU provider."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qnn_ep.ir.tensor import Array
from qnn_ep.tools.chat.decoder import Decoder
from qnn_ep.tools.measure.piece import Piece


@dataclass(frozen=True, slots=True)
class Quality:
    kl_divergence: float  # Of the next token, in nats, as a mean over all tokens.
    perplexity: float
    float_perplexity: float
    same_first_choice: float  # A share of the tokens.
    tokens: int


class Reference:
    """The float model's hidden states are kept, since its logits would fill the memory."""

    def __init__(self, decoder: Decoder, prompts: Array) -> None:
        self._decoder, self._prompts = decoder, prompts
        self._hidden = decoder.before_head(prompts)

    def judge(self, quantized: Decoder) -> Quality:
        expected = _log_probabilities(self._decoder, self._hidden)
        actual = _log_probabilities(quantized, quantized.before_head(self._prompts))
        figures = []
        for prompt, want, got in zip(self._prompts, expected, actual, strict=True):
            following = np.arange(len(prompt) - 1), prompt[1:]
            divergence = np.einsum("tv,tv->t", np.exp(want), want - got).mean()
            agreement = (want.argmax(1) == got.argmax(1)).mean()
            figures.append([divergence, -got[following].mean(), -want[following].mean(), agreement])
        kl, loss, float_loss, same = np.mean(figures, 0).tolist()
        return Quality(kl, float(np.exp(loss)), float(np.exp(float_loss)), same, self._prompts.size)


def _log_probabilities(decoder: Decoder, hidden: list[Array]) -> Iterator[Array]:
    head = Piece(decoder.graph, [decoder.logits])
    for x in hidden:
        (logits,) = head.run({decoder.head.input: x})[decoder.logits]
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        yield logits
