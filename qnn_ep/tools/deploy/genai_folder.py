"""Compiles a folder of onnxruntime-genai's model builder into one with two fixed graphs.

onnxruntime-genai feeds a prompt to the first in windows, and each new token to the second. Both
keep the cache in one buffer, and are told how much of it is filled.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from qnn_ep._util.files import atomic_write, refuse_overwriting
from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import InputError
from qnn_ep.tools.deploy.compile import Compiled, Job
from qnn_ep.tools.model.files import files_read, follow_links
from qnn_ep.tools.model.inputs import draw_inputs, read_outline

_CONFIG = "genai_config.json"
# The prompt's window is the most rows for which 4-bit weights keep the form that one token has.
_DEFAULT_SIZES = {"prompt": 64, "context": 1024}
_LAST, _TOTAL = "past_seq_len", "total_seq_len"  # onnxruntime-genai's names for these inputs.
# It takes the first padding token for the end of a prompt, and chat models pad with one that
# ends each turn. This is no token's number, and yet a valid index into the table of embeddings.
_PADDING_TOKEN = -1
_BESIDE_THE_MODEL = (".jinja", ".json", ".model", ".txt")  # The tokenizer's files.


def compile_genai_folder(
    folder: Path,
    out: Path,
    dims: Mapping[str, int],
    compile_jobs: Callable[[Sequence[Job]], list[Compiled]],
) -> list[Compiled]:
    """`dims` may give `prompt`, the tokens of a window, and `context`, the rows of the cache."""
    config = _read_config(folder)
    decoder, sizes = config["model"]["decoder"], _sizes(dims, config["model"]["context_length"])
    path = folder / decoder["filename"]
    beside = [
        file for file in folder.iterdir() if file.suffix in _BESIDE_THE_MODEL and file.is_file()
    ]
    sources = (*files_read(path), *beside)
    refuse_overwriting([out / file.name for file in beside], lambda: sources)

    jobs, stages = [], {}
    for name, tokens in (("prompt", sizes["prompt"]), ("token", 1)):
        model = _with_fixed_cache(path, decoder, tokens, sizes["context"])
        data_folder, edited = follow_links(model, path), model.SerializeToString()
        specs, has_external_data = read_outline(edited)
        inputs = draw_inputs(specs) | {_LAST: np.array([[tokens - 1]], np.int32)}
        target = out / f"{name}.onnx"
        jobs.append(
            Job(path, target, {}, inputs, sources, has_external_data, (edited, data_folder))
        )
        stages[name] = {
            "filename": target.name,
            "inputs": [x.name for x in model.graph.input],
            "outputs": [y.name for y in model.graph.output],
            "run_on_token_gen" if name == "prompt" else "run_on_prompt": False,
        }
    results = compile_jobs(jobs)
    for file in (file for file in beside if file.name != _CONFIG):
        with atomic_write(out / file.name) as partial:
            shutil.copyfile(file, partial)
    with atomic_write(out / _CONFIG) as partial:
        _configure(config, stages, sizes, results[0].soc_model)
        partial.write_text(json.dumps(config, indent=4) + "\n", encoding="utf-8")
    return results


def _read_config(folder: Path) -> Any:
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
        _ = config["model"]["context_length"], config["model"]["decoder"]["filename"]
    except OSError as error:
        raise InputError(f"cannot read '{folder / _CONFIG}': {error.strerror}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"'{folder / _CONFIG}' does not describe one decoder: {error!r}") from None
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


def _with_fixed_cache(path: Path, decoder: Any, tokens: int, context: int) -> onnx.ModelProto:
    """The place of the last token is an input, in place of the attention mask."""
    read_outline(path)  # It names what is wrong with a file that is no model.
    model = onnx.load(path, format="protobuf", load_external_data=False)
    graph, last, total = model.graph, f"{_LAST}/flat", f"{_TOTAL}/fixed"
    attention = [node for node in graph.node if node.op_type == "GroupQueryAttention"]
    for node in attention:
        node.input[5:7] = last, total
    needed, kept = {y.name for y in graph.output}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            kept.append(node)
    caches = {name for node in attention for name in (*node.input[3:5], *node.output[1:3])}
    ids = decoder.get("inputs", {}).get("input_ids", "input_ids")
    inputs = [x for x in graph.input if x.name in needed]
    if others := [x.name for x in inputs if x.name not in (ids, *caches)] or not attention:
        raise InputError(
            f"'{path}' must take its positions and its mask through GroupQueryAttention alone, as "
            f"the builder writes it with `-e cpu`"
            + (f", but it reads {others}" if attention else "")
        )

    def declared(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        tensor = info.type.tensor_type
        shape = [1, tokens, *(size.dim_value for size in tensor.shape.dim[2:])]
        if info.name in caches:
            shape = [1, decoder["num_key_value_heads"], context, decoder["head_size"]]
        return helper.make_tensor_value_info(info.name, tensor.elem_type, shape)

    lengths = [
        helper.make_tensor_value_info(name, TensorProto.INT32, shape)
        for name, shape in ((_LAST, [1, 1]), (_TOTAL, [1]))
    ]
    constants = [
        helper.make_tensor(total, TensorProto.INT32, [], [context]),
        helper.make_tensor(f"{_LAST}/shape", TensorProto.INT64, [1], [1]),
    ]
    flatten = helper.make_node("Reshape", [_LAST, f"{_LAST}/shape"], [last], last)
    fixed = helper.make_graph(
        [flatten, *reversed(kept)],
        graph.name,
        [*map(declared, inputs), *lengths],
        list(map(declared, graph.output)),
        [*(tensor for tensor in graph.initializer if tensor.name in needed), *constants],
    )
    graph.CopyFrom(fixed)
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
