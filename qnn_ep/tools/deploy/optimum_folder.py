"""Compiles a folder from `optimum-cli export onnx`: a model, or an encoder and its decoders."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir

from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import InputError
from qnn_ep.tools.deploy.preparation import Inputs, Source
from qnn_ep.tools.deploy.records import ModelToCompile
from qnn_ep.tools.deploy.sizes import dimensions
from qnn_ep.tools.deploy.spans import Span
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.model.editing import forget_shapes, lift_branch, self_contained
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import Feed, draw_inputs, input_specs, read_outline

_ENCODER, _MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
_FIRST_STEP, _LATER_STEPS = "decoder_model.onnx", "decoder_with_past_model.onnx"
_PAST, _SOURCE_LENGTH, _TOKENS = (
    "past_key_values",
    "encoder_sequence_length",
    "decoder_sequence_length",
)
# By Optimum's names for the dimensions.
_DEFAULT_SIZES = {
    "batch_size": Span(1, 1),
    "sequence_length": Span(1, 64),
    "past_sequence_length": Span(0, 255),
    _SOURCE_LENGTH: Span(1, 64),
    _TOKENS: Span(1, 8),
    "past_decoder_sequence_length": Span(1, 127),
}
_STEPS = 2  # That are taken after the first, for samples.
_MOST_DECODED = 2  # Of the encoder's samples.


def models_of_folder(
    folder: Path, out: Path, given: Mapping[str, Span], inputs: Inputs, scratch: Path
) -> list[ModelToCompile]:
    """`inputs` are for the encoder, or the only model. The decoders' samples are made from them."""
    has_decoder = (folder / _ENCODER).is_file()
    paths = (
        [folder / _ENCODER, *_decoders(folder, scratch)]
        if has_decoder
        else sorted(folder.glob("*.onnx"))
    )
    if len(paths) != (3 if has_decoder else 1):
        raise InputError(
            f"'{folder}' has no genai_config.json, and is no export of Optimum's: that has one "
            f".onnx file, or {_ENCODER} and decoders with a cache"
        )
    names = {name for path in paths for name in dimensions(read_outline(path)[0])}
    for name in given.keys() - names:
        raise InputError(f"the models have no dimension '{name}'{did_you_mean(name, names)}")

    def prepared(source: Source, spans: Mapping[str, Span]) -> ModelToCompile:
        own = {name: spans[name] for name in dimensions(source.specs) if name in spans}
        return source.to_compile(out / source.path.name, source.sizes(own))

    def made_up(model: ModelToCompile) -> ModelToCompile:
        return model._replace(is_seeded=inputs is None)

    spans, first = _DEFAULT_SIZES | dict(given), Source(paths[0], inputs, scratch)
    if not has_decoder:
        if inputs is None and any(spec.name.startswith(_PAST) for spec in first.specs):
            cpu = Cpu(first.path)
            first = Source(first.path, list(_decoded(cpu, cpu, {}, [1, 2, 3])), scratch)
        return [made_up(prepared(first, spans))]

    encoder, cpu = prepared(first, spans), Cpu(first.path)
    assert encoder.sizes
    sizes, seeded = encoder.sizes, draw_inputs(first.specs, encoder.sizes.most)
    feeds = [*encoder.samples.picked(range(min(len(encoder.samples), _MOST_DECODED)))] or [seeded]
    ends = (_encoded(cpu, sizes.resized(feeds[0], x)) for x in (sizes.least, sizes.most))
    # An encoder may shorten its input, as for sound.
    spans[_SOURCE_LENGTH] = Span(*(x["encoder_hidden_states"].shape[1] for x in ends))
    start, engines = _start_token(folder), list(map(Cpu, paths[1:]))
    runs = [list(_decoded(engines[0], engines[1], _encoded(cpu, x), [start])) for x in feeds]
    first_step = Source(paths[1], [run[0] for run in runs], scratch)
    later = Source(paths[2], [feed for run in runs for feed in run[1:]], scratch)
    decoders = prepared(first_step, spans), prepared(later, spans | {_TOKENS: Span(1, 1)})
    return [encoder, *map(made_up, decoders)]


def _encoded(encoder: Cpu, feed: Feed) -> Feed:
    """What the decoders read of the encoder."""
    states = next(iter(encoder.infer(feed).values()))
    mask = feed.get("attention_mask", np.ones(states.shape[:2], np.int64))
    return {"encoder_hidden_states": states, "encoder_attention_mask": mask}


def _start_token(folder: Path) -> int:
    try:
        return int(json.loads((folder / "config.json").read_bytes())["decoder_start_token_id"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"'{folder / 'config.json'}' gives no decoder_start_token_id: {error}"
        ) from None


def _decoded(first: Cpu, later: Cpu, encoded: Feed, prompt: list[int]) -> Iterator[Feed]:
    """The feeds of a few greedy steps."""
    batch = len(encoded.get("encoder_hidden_states", [0]))
    known, tokens, length = dict(encoded), np.tile(prompt, (batch, 1)), 0
    for engine in (first, *[later] * _STEPS):
        positions = np.arange(length, length := length + tokens.shape[1])
        known |= {
            "input_ids": tokens,
            "attention_mask": np.ones((batch, length), np.int64),
            "position_ids": np.tile(positions, (batch, 1)),
            "cache_position": positions,
        }
        specs = input_specs(engine.session)
        for spec in (spec for spec in specs if spec.name not in known):
            if not spec.name.startswith(_PAST):
                raise InputError(f"nothing is known of the decoder's input '{spec.name}'")
            sizes = (n if isinstance(n, int) else 0 for n in spec.shape[1:])
            known[spec.name] = np.zeros((batch, *sizes), spec.dtype)
        yield (feed := {spec.name: known[spec.name].astype(spec.dtype) for spec in specs})
        results = engine.infer(feed)
        known |= {name.replace("present", _PAST): y for name, y in results.items() if y.size}
        tokens = results["logits"][:, -1:].argmax(-1)


def _decoders(folder: Path, scratch: Path) -> list[Path]:
    """A merged one is split, since Qualcomm's provider loads no graph inside an If."""
    pair = [folder / _FIRST_STEP, folder / _LATER_STEPS]
    if all(path.is_file() for path in pair) or not (folder / _MERGED).is_file():
        return [path for path in pair if path.is_file()]
    for name, branch in ((_FIRST_STEP, "else_branch"), (_LATER_STEPS, "then_branch")):
        (scratch / name).write_bytes(_one_branch(folder / _MERGED, branch))
    return [scratch / _FIRST_STEP, scratch / _LATER_STEPS]


def _one_branch(merged: Path, which: str) -> bytes:
    source = OnnxGraph.load(merged)
    if [node.op for node in source.nodes] != ["If"]:
        raise InputError(f"'{merged}' is not one If, as Optimum merges decoders")
    model, graph, choice = source.model, source.model.graph, source.nodes[0]
    results = lift_branch(choice.definition, choice.attributes[which], f"{which}/")
    declared = list(graph.outputs)
    graph.outputs.clear()
    graph.remove(choice.definition, safe=False)
    for y, result in zip(declared, results, strict=True):
        # The merged form returns empty constants for the caches that a step leaves alone.
        if onnx_ir.convenience.get_const_tensor(result) is None:
            named = onnx_ir.Value(name=y.name, type=y.type, shape=y.shape)
            graph.append(onnx_ir.node("Identity", [result], outputs=[named]))
            graph.outputs.append(named)
    forget_shapes(model)
    lifted = OnnxGraph(model, source.folder)
    for x in [
        x for x in (*graph.inputs, *graph.initializers.values()) if not lifted.readers[str(x.name)]
    ]:
        graph.inputs.remove(x) if x.is_graph_input() else graph.initializers.pop(str(x.name))
    return bytes(self_contained(model).SerializeToString())
