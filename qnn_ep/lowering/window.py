"""The arithmetic of sliding windows, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qnn_ep.lowering.registry import require


@dataclass(frozen=True, slots=True)
class Window:
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pad_pairs: tuple[tuple[int, int], ...]
    output: tuple[int, ...]

    @classmethod
    def resolve(
        cls,
        sizes: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int] | None,
        dilations: Sequence[int] | None,
        pads: Sequence[int] | None,
        auto_pad: str,
    ) -> Window:
        rank = len(sizes)
        strides, dilations = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        if auto_pad.startswith("SAME"):
            totals = [
                max(0, (-(-n // s) - 1) * s + span - n)
                for n, s, span in zip(sizes, strides, spans, strict=True)
            ]
            before = [t // 2 if auto_pad == "SAME_UPPER" else t - t // 2 for t in totals]
            pairs = tuple((b, t - b) for b, t in zip(before, totals, strict=True))
        else:
            pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
            pairs = tuple(zip(pads[:rank], pads[rank:], strict=True))
        output = tuple(
            (n + sum(pair) - span) // s + 1
            for n, pair, span, s in zip(sizes, pairs, spans, strides, strict=True)
        )
        require(min(output) > 0, "the window is larger than the padded input")
        return cls(tuple(kernel), strides, dilations, pairs, output)

    def with_unit_height(self) -> dict[str, Any]:
        """The attributes of a 1-D window as a 2-D one of height 1."""
        before, after = self.pad_pairs[0]
        return {
            "kernel_shape": (1, *self.kernel),
            "strides": (1, *self.strides),
            "dilations": (1, *self.dilations),
            "pads": (0, before, 0, after),
        }
