"""`quantize` for a chat model: from a float folder and text to a folder in integers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir

from qnn_ep._util import progress
from qnn_ep._util.files import check_writable, put_in_place, refuse_overwriting
from qnn_ep._util.scratch import scratch_folder
from qnn_ep._util.text import count
from qnn_ep.errors import InputError, QnnWarning
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.tools.chat.calibration import Calibration, calibrate
from qnn_ep.tools.chat.config import CONFIG, Config
from qnn_ep.tools.chat.decoder import Decoder
from qnn_ep.tools.chat.qdq import QdqWriter
from qnn_ep.tools.chat.quality import Quality, Reference
from qnn_ep.tools.chat.rotation import rotated
from qnn_ep.tools.chat.text import Prompts, read_prompts
from qnn_ep.tools.chat.weight_store import WeightStore, matrix_of
from qnn_ep.tools.model.files import FilePath, copy_beside, files_beside, files_read, output_file
from qnn_ep.tools.results import Result, one_line, percent

DEFAULT_MAX_KL = 0.15
_AIM = 0.85  # Of the limit, so that other text stays under it too.
_ROUNDS = 4  # Of giving more weights 8 bits. After the last, all have them.


@dataclass(frozen=True, repr=False)
class ChatQuantization(Result):
    """See docs/chat.md."""

    model: str
    ok: bool
    quality: Quality  # On text that took no part in calibrating or choosing.
    max_kl: float
    calibration_tokens: int
    in_4_bits: tuple[str, ...]  # The products, by the labels of the float model's nodes.
    in_8_bits: tuple[str, ...]
    files: tuple[str, ...]

    @property
    def verdict(self) -> str:
        if self.ok:
            return f"Wrote {Path(self.files[0]).parent}"
        return (
            f"Nothing was written: the KL divergence of {self.quality.kl_divergence:.3f} is past "
            f"the limit of {self.max_kl:g}. Give more text or --weights 8, or raise --max-kl"
        )

    def _lines(self, everything: bool) -> Iterator[str]:
        found = self.quality
        yield (
            f"{self.model}: 16-bit activations and an 8-bit cache, calibrated on "
            f"{count(self.calibration_tokens, 'token')}"
        )
        yield f"  products with 4-bit weights: {len(self.in_4_bits)}; 8-bit: {len(self.in_8_bits)}"
        yield f"On {count(found.tokens, 'other token')}, against the float model on the CPU:"
        yield f"  KL divergence {found.kl_divergence:.3f}, with a limit of {self.max_kl:g}"
        yield f"  perplexity {found.perplexity:,.2f}, from {found.float_perplexity:,.2f}"
        yield f"  the same first choice for {percent(found.same_first_choice)}"
        yield self.verdict


def quantize_chat(
    folder: FilePath,
    text: FilePath,
    out: FilePath,
    *,
    weights: int = 4,
    max_kl: float = DEFAULT_MAX_KL,
) -> ChatQuantization:
    """Write a float `folder` of onnxruntime-genai's model builder to `out`, in integers.

    `text` is a file like what the model will read. With 4-bit `weights`, the products that need
    them get 8. If the KL divergence is past `max_kl`, this warns and writes nothing.
    """
    result = quantize_folder(folder, text, out, weights, max_kl)
    if not result.ok:
        warnings.warn(result.verdict, QnnWarning, stacklevel=2)
    return result


def quantize_folder(
    folder: FilePath, text: FilePath, out: FilePath, weights: int, max_kl: float
) -> ChatQuantization:
    if weights not in (4, 8):
        raise InputError(f"weights have 4 or 8 bits, not {weights!r}")
    if not 0 < max_kl < math.inf:
        raise InputError(f"the limit of the KL divergence must be above 0, not {max_kl}")
    source, text, out = (Path(x).expanduser().absolute() for x in (folder, text, out))
    config = Config(source)
    decoder, beside = Decoder.load(config), files_beside(source)
    products = _float_products(decoder)
    model, originals = out / config.model_path.relative_to(source), [*files_read(config.model_path)]
    written = [model, model.with_name(f"{model.name}.data")]
    copies = [file for file in beside if file != text]
    refuse_overwriting(
        [*written, *(out / file.name for file in copies)], lambda: [*originals, *beside, text]
    )
    prompts = read_prompts(text, source, config.longest)
    check_writable(model)
    with scratch_folder(beside=model) as scratch:
        try:
            quantized, narrow, quality = _quantized(decoder, prompts, scratch, weights, max_kl)
        except ORT_ERRORS as error:
            raise InputError(f"'{source}' does not run on the text: {one_line(error)}") from None
        if is_ok := quality.kl_divergence <= max_kl:
            (staged := scratch / "whole").mkdir()
            onnx_ir.save(quantized.graph.model, staged / model.name, "protobuf", written[1].name)
            for path in reversed(written):
                put_in_place(staged / path.name, path, originals)
            copy_beside((file for file in copies if file != config.path), out)
            with output_file(out / CONFIG, [config.path]) as partial:
                partial.write_text(config.as_text(), "utf-8")
    wide = tuple(label for label in products if label not in narrow)
    files = (*written, *(out / file.name for file in copies)) if is_ok else ()
    return ChatQuantization(
        source.name, is_ok, quality, max_kl, prompts.calibrating.size, tuple(narrow), wide,
        tuple(map(str, files)),
    )  # fmt: skip


def _float_products(decoder: Decoder) -> list[str]:
    nodes = [node for each in (*decoder.layers, decoder.head) for node in each.having("MatMul")]
    labels = [x.label for x in nodes if matrix_of(decoder.graph, x.reads[1]) is not None]
    if not labels or any(each.having("MatMulNBits", "QuantizeLinear") for each in decoder.layers):
        raise InputError(
            f"'{decoder.config.folder}' is not in float32; build it with `-p fp32 -e cpu`"
        )
    return labels


def _quantized(
    decoder: Decoder, prompts: Prompts, scratch: Path, weights: int, max_kl: float
) -> tuple[Decoder, list[str], Quality]:
    store = WeightStore(scratch)
    with progress.step("Rotating the hidden state"):
        turned = rotated(decoder, store)
    with progress.step(f"Calibrating on {count(prompts.calibrating.size, 'token')}"):
        found = calibrate(turned, prompts.calibrating, store if weights == 4 else None)
    writer, narrow = QdqWriter(turned, found, store), list(found.narrow)
    if narrow:
        with progress.step("Choosing the weights that need 8 bits"):
            narrow = _narrow_enough(writer, found, Reference(decoder, prompts.choosing), max_kl)
    with progress.step(f"Judging on {count(prompts.judging.size, 'token')}"):
        quantized = writer.write(narrow)
        return quantized, narrow, Reference(decoder, prompts.judging).judge(quantized)


def _narrow_enough(
    writer: QdqWriter, found: Calibration, reference: Reference, max_kl: float
) -> list[str]:
    """The products that can keep 4 bits. The divergence is taken to grow with their noise."""
    narrow, aim = dict(found.noises), _AIM * max_kl
    for _ in range(_ROUNDS):
        divergence = reference.judge(writer.write(narrow)).kl_divergence
        progress.advance(f"{len(narrow)} in 4 bits: a KL divergence of {divergence:.3f}")
        if divergence <= aim or not narrow:
            return list(narrow)
        _drop_noisiest(narrow, found, sum(narrow.values()) * (aim / divergence) ** 1.5)
    return []


def _drop_noisiest(narrow: dict[str, float], found: Calibration, bearable: float) -> None:
    """Those with the most noise for their size go first."""
    sizes: Mapping[str, int] = {label: found.narrow[label].steps.size for label in narrow}
    for label in sorted(narrow, key=lambda label: -narrow[label] / sizes[label]):
        if not sum(narrow.values()) <= bearable:
            del narrow[label]
