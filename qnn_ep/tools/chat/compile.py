"""`compile` for a chat model: a folder whose models onnxruntime-genai runs in turn.

embedding (CPU) > prompt or token, in parts (NPU) > cache (CPU) > head (NPU) > logits (CPU)
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir

from qnn_ep._util import progress
from qnn_ep._util.files import refuse_overwriting
from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.options import Options
from qnn_ep.tools.chat.config import CONFIG, Config
from qnn_ep.tools.chat.decoder import Decoder, Stretch
from qnn_ep.tools.chat.fixed_cache import with_fixed_cache
from qnn_ep.tools.chat.head import with_split_head
from qnn_ep.tools.chat.rehearsal import rehearse
from qnn_ep.tools.deploy.records import Compiled, ModelToCompile, Packaging, total_of
from qnn_ep.tools.deploy.writing import Output, output_folder
from qnn_ep.tools.measure.piece import Piece, nodes_between
from qnn_ep.tools.model.editing import cut, serialized
from qnn_ep.tools.model.files import copy_beside, files_beside, files_read
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import Feed
from qnn_ep.tools.model.samples import Sample, Samples
from qnn_ep.tools.results import one_line

DEFAULT_MAX_BINARY_MB = 1000
# The prompt's window is the most rows for which 4-bit weights keep the form that one token has.
_DEFAULT_SIZES = {"prompt": 64, "context": 1024}
_OVERHEAD = 1.1  # A first guess of a binary's size over its weights'.
_LEAST_EXTERNAL_BYTES = 1 << 16


def compile_chat(
    folder: Path,
    out: Path,
    dims: Mapping[str, int],
    max_binary_mb: int,
    options: Options,
    packaging: Packaging,
) -> list[Compiled]:
    """`dims` may give `prompt`, the tokens of a window, and `context`, the rows of the cache."""
    config = Config(folder)
    beside, files = files_beside(folder), list(files_read(config.model_path))
    refuse_overwriting([out / file.name for file in beside], lambda: (*files, *beside))
    with progress.step(f"Reading {folder.name}"):
        decoder = Decoder.load(config)
        window, context, notes = _sizes(decoder, dims)
        try:
            pipeline = _Pipeline(decoder, window, context, max_binary_mb * 10**6, out, files)
        except ORT_ERRORS as error:
            raise InputError(f"'{folder}' does not run: {one_line(error)}") from None
    with (
        progress.step(f"Compiling {folder.name}"),
        output_folder(out / CONFIG, files, beside, options) as output,
    ):
        results = pipeline.write(output, packaging)
        text = config.as_pipeline(pipeline.stages, window, context, pipeline.cache_layers)
        output.place_for(out / CONFIG).write_text(text, "utf-8")
        copy_beside((file for file in beside if file != config.path), out)
    step = total_of([each.estimate for each in pipeline.for_token])
    sizes = {"prompt": str(window), "context": str(context)}
    first = replace(results[0], token_step=step, sizes=sizes, notes=(*results[0].notes, *notes))
    return [first, *results[1:]]


def _sizes(decoder: Decoder, dims: Mapping[str, int]) -> tuple[int, int, list[str]]:
    """The window, the context, and notes on them."""
    for name in dims.keys() - _DEFAULT_SIZES.keys():
        hint = did_you_mean(name, _DEFAULT_SIZES)
        raise InputError(f"a folder has the sizes prompt and context, not '{name}'{hint}")
    longest, short = decoder.config.longest, _first_tables_reach(decoder)
    context = dims.get("context", min(_DEFAULT_SIZES["context"], short))
    window = dims.get("prompt", math.gcd(context, min(_DEFAULT_SIZES["prompt"], context // 2)))
    if not 1 < window < context <= longest or context % window:
        raise InputError(
            f"the context ({context}) must be a multiple of the prompt's window ({window}), "
            f"longer than that, and at most the model's {longest}"
        )
    note = f"the model's rotary table for more than {short:,} tokens is used for shorter chats too"
    return window, context, [note] * (context > short)


def _first_tables_reach(decoder: Decoder) -> int:
    """The longest sequence before the model changes to other rotary tables, as Phi does."""
    first = decoder.chosen_tables(1)

    def has_changed(length: int) -> bool:
        return any(not np.array_equal(decoder.table(x, length), first[x]) for x in first)

    return bisect.bisect_left(range(1, decoder.config.longest + 1), True, key=has_changed)


class _Pipeline:
    def __init__(
        self, decoder: Decoder, window: int, context: int, limit: int, out: Path, files: list[Path]
    ) -> None:
        self._decoder, self._limit, self._out, self._files = decoder, limit, out, files
        self._fixed = with_fixed_cache(decoder, window, context, is_for_one_token=False)
        self._single = with_fixed_cache(decoder, window, context, is_for_one_token=True)
        self._windows, self._token = rehearse(decoder, self._fixed, self._single, window, context)
        if self._token[next(iter(self._fixed.caches))].dtype == np.uint8:
            # The emulator is slow, and integers cannot overflow on the first token as floats can.
            del self._windows[0]
        self.cache_layers = len(decoder.attention) + 1
        self.stages: dict[str, Any] = {}  # As the configuration lists them.
        self.for_token: list[Compiled] = []
        self._edges: dict[str, tuple[Sequence[str], Sequence[str]]] = {}  # Inputs and outputs.

    def write(self, output: Output, packaging: Packaging) -> list[Compiled]:
        decoder, fixed, graph = self._decoder, self._fixed, self._fixed.graph
        given = [decoder.ids, decoder.config.name_of("attention_mask"), *fixed.caches]
        self._on_cpu(output, "embedding", graph, given, [decoder.embedding.output, *fixed.for_npu])
        results = self._layers(output, packaging)
        given += fixed.outputs_of(decoder.layers)
        wanted = [fixed.last_token, fixed.remaining, *fixed.caches.values()]
        self._on_cpu(output, "cache", graph, given, wanted)
        return results + self._head(output, packaging._replace(share_weights=False))

    def _layers(self, output: Output, packaging: Packaging) -> list[Compiled]:
        """As few parts as the limit allows. One that comes out too large is cut shorter."""
        layers, results, overhead = self._decoder.layers, list[Compiled](), _OVERHEAD
        while layers:
            totals = np.cumsum([self._weight_bytes(layer) for layer in layers]) * overhead
            even = totals[-1] / max(math.ceil(totals[-1] / self._limit), 1) + totals[0] / 2
            count = max(int(np.searchsorted(totals, min(even, self._limit), "right")), 1)
            suffix = f"_{len(results) // 2 + 1}" * bool(results)
            ends = layers[0].input, self._fixed.outputs_of(layers[:count])
            prompt = self._on_npu(f"prompt{suffix}", self._fixed.graph, *ends, self._windows)
            token = self._on_npu(f"token{suffix}", self._single.graph, *ends, [self._token])
            made, size = output.compile([prompt, token], packaging, self._limit)
            if made:
                self._add(prompt, made[0], run_on_token_gen=False)
                self._add(token, made[1], run_on_prompt=False)
                layers, results = layers[count:], results + made
            elif count == 1:
                raise self._too_small("one layer", size)
            else:
                overhead *= size / totals[count - 1]
        return results

    def _head(self, output: Output, packaging: Packaging) -> list[Compiled]:
        head = self._decoder.head
        count = math.ceil(self._weight_bytes(head) * _OVERHEAD / self._limit) or 1
        while True:
            graph, pieces = with_split_head(self._fixed.graph, self._fixed.head_output, count)
            names = ["head", *(f"head_{n + 1}" for n in range(1, len(pieces)))]
            done = []
            for name, piece in zip(names, pieces, strict=True):
                model = self._on_npu(name, graph, self._fixed.last_token, [piece], [self._token])
                made, size = output.compile([model], packaging, self._limit)
                if not made:
                    break
                done.append((model, made[0]))
            if len(done) == len(pieces):
                break
            if done or len(pieces) < count:  # The first is the widest, so no other is too large.
                raise self._too_small("a piece of the head", size)
            count = math.ceil(count * size / self._limit)
        for model, compiled in done:
            self._add(model, compiled, is_lm_head=True)
        logits = [self._decoder.logits]
        for wanted in (*zip(pieces), logits):
            self._token |= Piece(graph, wanted).run(self._token)
        self._on_cpu(
            output, "logits", graph, [*pieces, self._fixed.remaining], logits, is_lm_head=True
        )
        return [compiled for _, compiled in done]

    def _too_small(self, what: str, size: int) -> InputError:
        return InputError(f"{what} takes {math.ceil(size / 1e6):,} MB; raise --max-binary-mb")

    def _weight_bytes(self, stretch: Stretch) -> int:
        """As the NPU stores them: a float has two bytes, and scales take little."""
        graph = self._decoder.graph
        nodes = nodes_between(graph, {stretch.input}, [stretch.output])
        names = {name for node in nodes if node.op != "RotaryEmbedding" for name in node.reads}
        weights = filter(None, map(graph.initializers.get, names))
        return 1 + sum(2 * w.size if w.dtype.is_floating_point() else w.nbytes for w in weights)

    def _on_npu(
        self, name: str, graph: OnnxGraph, start: str, wanted: Sequence[str], runs: Sequence[Feed]
    ) -> ModelToCompile:
        given = {start, *self._fixed.for_npu, *self._fixed.caches}
        model, feed = cut(graph, nodes_between(graph, given, wanted), wanted, runs[0])
        for y in model.graph.outputs:
            y.shape = y.shape if y.name in runs[0] else None
        self._edges[name] = [*feed], wanted
        samples = [Sample("seeded tokens", {x: run[x] for x in feed}.copy) for run in runs]
        return ModelToCompile(
            self._decoder.config.model_path, self._out / f"{name}.onnx", {}, Samples(samples),
            self._files, (), False, serialized(model, graph), is_seeded=True,
        )  # fmt: skip

    def _add(self, model: ModelToCompile, compiled: Compiled, **when: bool) -> None:
        provider = {"QNN": {"backend_type": "htp", "soc_model": str(compiled.soc_model)}}
        self._list(model.out.stem, **when, session_options={"provider_options": [provider]})
        self.for_token += [compiled] * when.get("run_on_token_gen", True)

    def _on_cpu(
        self, output: Output, name: str, graph: OnnxGraph, given: Iterable[str],
        wanted: Sequence[str], **when: bool,
    ) -> None:  # fmt: skip
        """One model for a window and for a token: the sizes in which they differ stay open."""
        model, feed = cut(graph, nodes_between(graph, {*given}, wanted), wanted, self._token)
        for x in (*model.graph.inputs, *model.graph.outputs):
            if (other := self._windows[0].get(str(x.name))) is not None:
                pairs = zip(x.shape or (), other.shape, strict=True)
                x.shape = onnx_ir.Shape(a if a == b else None for a, b in pairs)
        self._edges[name] = [*feed], wanted
        self._list(name, **when)
        path = self._out / f"{name}.onnx"
        data = output.place_for(path.with_name(f"{path.name}.data"))
        onnx_ir.save(model, output.place_for(path), "protobuf", data.name, _LEAST_EXTERNAL_BYTES)

    def _list(self, name: str, **more: object) -> None:
        inputs, outputs = self._edges[name]
        self.stages[name] = {
            "filename": f"{name}.onnx",
            "inputs": inputs,
            "outputs": outputs,
            **more,
        }
