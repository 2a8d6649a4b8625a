"""Compiles a folder of onnxruntime-genai's model builder into one with two fixed graphs.

onnxruntime-genai feeds a prompt to the first in windows, and each new token to the second. Both
keep the cache in one buffer, and are told how much of it is filled.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir.tape import Tape

from qnn_ep._util.files import refuse_overwriting
from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import InputError
from qnn_ep.ir.source.slicing import needed_for
from qnn_ep.tools.deploy.records import Compiled, ModelToCompile
from qnn_ep.tools.deploy.writing import copy_beside, files_beside
from qnn_ep.tools.model.editing import forget_shapes, serialized
from qnn_ep.tools.model.files import files_read, output_file
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import draw_inputs, read_outline
from qnn_ep.tools.model.samples import Sample, Samples

CONFIG = "genai_config.json"
# The prompt's window is the most rows for which 4-bit weights keep the form that one token has.
_DEFAULT_SIZES = {"prompt": 64, "context": 1024}
_LAST, _TOTAL = "past_seq_len", "total_seq_len"  # onnxruntime-genai's names for these inputs.
# onnxruntime-genai ends a prompt at the first padding token, and chat models pad with the token
# that also ends each turn. No real token is -1, yet Gather takes it: it means the last row.
_PADDING_TOKEN = -1


def compile_genai_folder(
    folder: Path,
    out: Path,
    dims: Mapping[str, int],
    compile_models: Callable[[Sequence[ModelToCompile]], list[Compiled]],
) -> list[Compiled]:
    """`dims` may give `prompt`, the tokens of a window, and `context`, the rows of the cache."""
    config = _read_config(folder)
    decoder, sizes = config["model"]["decoder"], _sizes(dims, config["model"]["context_length"])
    path = folder / decoder["filename"]
    beside = files_beside(folder)
    files = tuple(files_read(path))
    refuse_overwriting([out / file.name for file in beside], lambda: (*files, *beside))
    read_outline(path)  # It names what is wrong with a file that is no model.
    graph = OnnxGraph.load(path)

    models, stages = [], {}
    for name, tokens in (("prompt", sizes["prompt"]), ("token", 1)):
        model = _with_fixed_cache(graph, path, decoder, tokens, sizes["context"])
        edited, target = serialized(model, graph), out / f"{name}.onnx"
        specs, has_external_data = read_outline(edited.content)
        inputs = draw_inputs(specs) | {_LAST: np.array([[tokens - 1]], np.int32)}
        samples = Samples([Sample("seeded inputs", inputs.copy)])
        seeded = ModelToCompile(path, target, {}, samples, files, beside, has_external_data, edited)
        models.append(seeded._replace(is_seeded=True))
        stages[name] = {
            "filename": target.name,
            "inputs": [x.name for x in model.graph.inputs],
            "outputs": [y.name for y in model.graph.outputs],
            "run_on_token_gen" if name == "prompt" else "run_on_prompt": False,
        }
    results = compile_models(models)
    copy_beside((file for file in beside if file.name != CONFIG), out)
    with output_file(out / CONFIG, [folder / CONFIG]) as partial:
        _configure(config, stages, sizes, results[0].soc_model)
        partial.write_text(json.dumps(config, indent=4) + "\n", encoding="utf-8")
    return results


def _read_config(folder: Path) -> Any:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        _ = config["model"]["context_length"], config["model"]["decoder"]["filename"]
    except OSError as error:
        raise InputError(f"cannot read '{folder / CONFIG}': {error.strerror}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"'{folder / CONFIG}' does not describe one decoder: {error!r}") from None
    return config


def _sizes(dims: Mapping[str, int], longest: int) -> dict[str, int]:
    for name in dims.keys() - _DEFAULT_SIZES.keys():
        hint = did_you_mean(name, _DEFAULT_SIZES)
        raise InputError(f"a folder has the sizes prompt and context, not '{name}'{hint}")
    sizes = _DEFAULT_SIZES | {"context": min(_DEFAULT_SIZES["context"], longest)} | dict(dims)
    prompt, context = sizes["prompt"], sizes["context"]
    if not 1 < prompt < context <= longest or context % prompt:
        raise InputError(
            f"the context ({context}) must be a multiple of the prompt's window ({prompt}), "
            f"longer than that, and at most the model's {longest}"
        )
    return sizes


def _with_fixed_cache(
    original: OnnxGraph, path: Path, decoder: Any, tokens: int, context: int
) -> onnx_ir.Model:
    """Attention reads the last token's position from a new input, and no longer from the mask."""
    model, int32 = original.model.clone(), onnx_ir.DataType.INT32
    graph, tape = model.graph, Tape(model.graph)
    lengths = onnx_ir.val(_LAST, int32, [1, 1]), onnx_ir.val(_TOTAL, int32, [1])
    total = tape.initializer(onnx_ir.tensor(context, int32), f"{_TOTAL}/fixed")
    shape = tape.initializer(onnx_ir.tensor([1], onnx_ir.DataType.INT64), f"{_LAST}/shape")
    last = onnx_ir.Value(name=f"{_LAST}/flat")
    graph.insert_before(
        graph[0], onnx_ir.node("Reshape", [lengths[0], shape], outputs=[last], name=last.name)
    )
    attention = [node for node in graph if node.op_type == "GroupQueryAttention"]
    for node in attention:
        node.replace_input_with(5, last)
        node.replace_input_with(6, total)
    nodes = OnnxGraph(model, original.folder).nodes
    unused = set(nodes).difference(needed_for(original.outputs, nodes))
    graph.remove([node.definition for node in unused], safe=True)
    caches = {x for node in attention for x in (*node.inputs[3:5], *node.outputs[1:3])}
    ids = decoder.get("inputs", {}).get("input_ids", "input_ids")
    inputs = [x for x in graph.inputs if x.uses()]
    if others := [x.name for x in inputs if x.name != ids and x not in caches] or not attention:
        raise InputError(
            f"'{path}' must take its positions and its mask through GroupQueryAttention alone, as "
            f"the builder writes it with `-e cpu`"
            + (f", but it reads {others}" if attention else "")
        )
    forget_shapes(model)
    cache_shape = [1, decoder["num_key_value_heads"], context, decoder["head_size"]]
    for x in (*inputs, *graph.outputs):
        x.shape = onnx_ir.Shape(cache_shape if x in caches else [1, tokens, *(x.shape or ())[2:]])
    graph.inputs.clear()
    graph.inputs.extend([*inputs, *lengths])
    return model


def _configure(config: Any, stages: Mapping[str, Any], sizes: Mapping[str, int], soc: int) -> None:
    model = config["model"]
    model |= {
        "type": "decoder-pipeline",
        "context_length": sizes["context"],
        "pad_token_id": _PADDING_TOKEN,
    }
    decoder = model["decoder"]
    del decoder["filename"]
    decoder["pipeline"] = [stages]
    decoder["sliding_window"] = {
        "window_size": sizes["prompt"],
        "alignment": "left",
        "slide_key_value_cache": False,
    }
    decoder.setdefault("inputs", {}).update(
        past_sequence_length=_LAST, total_sequence_length=_TOTAL
    )
    provider = {"QNN": {"backend_type": "htp", "soc_model": str(soc)}}
    decoder.setdefault("session_options", {})["provider_options"] = [provider]
    search = {"max_length": sizes["context"], "past_present_share_buffer": True}
    config.setdefault("search", {}).update(search)
