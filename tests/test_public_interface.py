"""What has been released. Entries may be added here, and none may change or go."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import qnn_ep
from qnn_ep.cli import COMMANDS, build_parser
from qnn_ep.options import KINDS

FUNCTIONS = {
    "accelerate": "(*, summary=True, **options)",
    "add_listener": "(listener)",
    "builder": "(op, *, domain='', since=1, limits='', quantized=False)",
    "compare": "(model, inputs=None, *, dims=None, reference=None, out=None, **options)",
    "compile_model": "(model, out, *, dims=None, embed=False, allow_cpu=True, inputs=None, "
    "bound=None, socs=(), shapes=None, share_weights=True, tune=False, max_binary_mb=None, "
    "**options)",
    "explain": "(model, inputs=None, *, dims=None, **options)",
    "get_ep_name": "()",
    "get_ep_names": "()",
    "get_library_path": "()",
    "get_recorder_path": "()",
    "profile": "(model, inputs=None, *, dims=None, trace=None, **options)",
    "quantize": "(model, inputs, out, *, min_sqnr=None, score=None, min_score=None, report=None, "
    "**options)",
    "quantize_chat": "(folder, text, out, *, weights=4, max_kl=0.15)",
    "record": "(folder, *, max_runs=None, max_bytes=None)",
    "register": "()",
    "remove_builder": "(function)",
    "remove_listener": "(listener)",
    "report": "(model, inputs=None, *, out, dims=None, reference=None, **options)",
    "require": "(condition, reason)",
    "session": "(model, session_options=None, **options)",
    "state": "()",
}
CLASSES = {
    **dict.fromkeys(["BackendError", "Error", "InputError", "OptionError"], ""),
    **dict.fromkeys(["Const", "OpDef", "QnnWarning", "Unsupported"], ""),
    **dict.fromkeys(["Comparison", "Explanation", "Profile", "Report"], "as_dict"),
    "Quantization": "ok verdict chosen recipes layers files samples agreements notes as_dict",
    "ChatQuantization": "ok verdict quality in_4_bits in_8_bits files as_dict",
    "Compiled": "files soc_model partitions backend_nodes cpu_nodes checked_on repairs tuning "
    "others sizes samples guarded stock_sqnr_db notes manifest estimate token_step",
    "Emitter": "onnx emit constant scalar full cast reshape squeeze unsqueeze transpose moveaxis "
    "slice take concat broadcast_to axis wants",
    "Event": "kind session_id state",
    "Op": "Conv2d ElementWiseAdd ElementWiseSubtract FullyConnected MatMul Relu",
    "PartitionState": "name nodes is_dynamic variants check",
    "SessionState": "id model_path session_options provider_options backend backend_path soc_model "
    "partitions cpu_nodes runs repairs",
    "Tensor": "shape rank size dtype is_float is_constant value",
}
MODEL = "model --inputs --dim --option"
TOLERANCES = "--backend --rtol --atol --timeout"
ARGUMENTS = {
    "demo": "--out",
    "backends": "--install",
    "run": f"{MODEL} --out --record --min-sqnr",
    "compile": f"{MODEL} --soc --out --embed --no-cpu --tune --no-verify --shapes --no-share "
    "--bound --max-binary-mb",
    "doctor": "--option",
    "quantize": "model --inputs --out --soc --min-sqnr --report --option --text --weights --max-kl",
    "explain": f"{MODEL} --all",
    "compare": f"{MODEL} --reference --out --min-sqnr --all",
    "profile": f"{MODEL} --trace --all",
    "report": f"{MODEL} --reference --out",
    "record": "dump command --backend --max-runs --max-bytes",
    "replay": f"dump {TOLERANCES} --c --inputs --out --record --soc-model",
    "render": "dump",
    "show": "dump --all",
    "reduce": f"dump {TOLERANCES} --out --scrub --budget",
}
OPTIONS = """
    backend_path backend_type cache_dir cpu_nodes debug device_id disable_quirks dump_json_qnn_graph
    dynamic_shapes enable_htp_fp16_precision finalize_search_seconds htp_arch
    htp_graph_finalization_optimization_mode htp_performance_mode json_qnn_graph_dir
    keep_small_partitions max_shape_variants offload_graph_io_quantization op_packages
    precompile_shapes profiling_file_path profiling_level qnn_context_priority qnn_saver_path
    rewrites rpc_control_latency saver_dir soc_model vtcm_mb
    backend_timeout_seconds barrier_nodes fault_dir float_nodes repair_seconds separate_nodes verify
    scaled_nodes
    worker_process
    cache_limit_mb
    max_variant_mb shape_buckets enable_block_quant_weight_optimization low_bit_weights
    dump_qnn_ir_dlc dump_qnn_ir_dlc_dir qnn_ir_backend_path enable_htp_fp16_clamp_overflow
    enable_htp_graph_splitting htp_graph_splitting_num_prepare_threads enable_htp_prepare_only
    enable_htp_shared_memory_allocator enable_htp_spill_fill_buffer extended_udma fuse_activations
    htp_reused_io_limit_mb
"""


def test_the_public_names_are_these_and_are_documented():
    assert set(qnn_ep.__all__) == {*FUNCTIONS, *CLASSES}
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    assert set(re.findall(r"`(\w+)`", page)) >= {*qnn_ep.__all__, *COMMANDS}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature(name):
    signature = inspect.signature(getattr(qnn_ep, name))
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    assert str(inspect.Signature(bare)) == FUNCTIONS[name]


@pytest.mark.parametrize("name", CLASSES)
def test_attributes(name):
    kind = getattr(qnn_ep, name)
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    assert {*dir(kind), *fields} >= set(CLASSES[name].split())


def test_commands_and_their_arguments():
    commands = build_parser()._subparsers._group_actions[0].choices
    actual = {
        name: {(action.option_strings or [action.dest])[-1] for action in parser._actions}
        for name, parser in commands.items()
    }
    assert actual == {name: {"--help", "--json", *text.split()} for name, text in ARGUMENTS.items()}


def test_options():
    assert set(KINDS) == set(OPTIONS.split())
