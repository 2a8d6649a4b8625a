"""The provider's options: one table of their keys, kinds, defaults, help and traits."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import OptionError, QnnWarning
from qnn_ep.options import kinds
from qnn_ep.options.kinds import (
    FLAG,
    NAMES,
    PATH,
    SCALED_NAMES,
    Buckets,
    Kind,
    OpPackage,
    choice,
    integer,
)

__all__ = [
    "CONTEXT_PRIORITIES", "FLAG", "KINDS", "NOT_IMPLEMENTED", "PATH", "Buckets", "OpPackage",
    "Options", "Trait", "choice", "integer", "options_as_text", "parse_options", "parse_value",
    "switched_on",
]  # fmt: skip
CONTEXT_PRIORITIES = {
    "low": 0, "normal_low": 50, "normal": 100, "normal_high": 150,
    "high": 200, "high_plus": 300, "critical": 400, "critical_plus": 500,
}  # fmt: skip


class Trait(enum.Flag):
    NEEDS_DEVICE = enum.auto()  # Its effect cannot be seen on the emulator.
    NOT_IN_KEY = enum.auto()  # It changes nothing in a compiled graph, so the cache ignores it.
    OBSERVES = enum.auto()  # It only records or watches a session.
    WRITES_FILE = enum.auto()  # It names a file that gets written.
    WRITES_FOLDER = enum.auto()  # It names a folder that gets written into.
    NAMES_CHIP = enum.auto()
    NAMES_INPUTS = enum.auto()  # It fits the whole model, but no part that is cut from it.


def option(kind: Kind, default: Any, help: str, *traits: Trait) -> Any:
    return field(default=default, metadata={"kind": kind, "help": help, "traits": traits})


@dataclass(frozen=True, slots=True)
class Options:
    backend_type: str | None = option(
        choice("htp", "cpu", "saver"),
        None,
        "The backend: `htp`, unless `backend_path` is given. `saver` is Qualcomm's own Saver.",
    )
    backend_path: Path | None = option(
        PATH, None, "A backend library. A bare file name is looked for in the usual places."
    )
    soc_model: int | None = option(
        kinds.SOC,
        None,
        "The [chip](chips.md) to compile for: by default the device's own, and 60 on the emulator.",
        Trait.NAMES_CHIP,
    )
    htp_arch: int = option(
        kinds.ARCHITECTURE, 0, "The least HTP architecture; 0 is the chip's own.", Trait.NAMES_CHIP
    )
    device_id: int = option(
        integer("an index"),
        0,
        "The device that `htp_arch` and power settings apply to.",
        Trait.NEEDS_DEVICE,
    )
    vtcm_mb: int = option(
        integer("megabytes"), 0, "On-chip memory for each graph; 0 is all of the chip's."
    )
    htp_graph_finalization_optimization_mode: int = option(
        choice("0", "1", "2", "3", result=int),
        0,
        "From 1 to 3, HTP's compiler works longer. 0 leaves it to the optimization "
        "`longer_finalize`, which chooses 3 for most graphs.",
    )
    qnn_context_priority: str = option(
        choice(*CONTEXT_PRIORITIES),
        "normal",
        "Priority among the NPU's clients.",
        Trait.NEEDS_DEVICE,
        Trait.NOT_IN_KEY,
    )
    htp_performance_mode: str = option(
        choice(
            "default",
            "burst",
            "sustained_high_performance",
            "high_performance",
            "balanced",
            "low_balanced",
            "high_power_saver",
            "power_saver",
            "low_power_saver",
            "extreme_power_saver",
        ),
        "default",
        "The NPU's clocks. `burst` and `sustained_high_performance` let them fall 300 ms after a "
        "run.",
        Trait.NEEDS_DEVICE,
        Trait.NOT_IN_KEY,
    )
    rpc_control_latency: int = option(
        integer("microseconds"),
        0,
        "How soon the host must wake for the NPU; 0 leaves it unset.",
        Trait.NEEDS_DEVICE,
        Trait.NOT_IN_KEY,
    )
    enable_htp_fp16_precision: bool = option(
        FLAG,
        False,
        "Ask for half precision. On the emulator the SoC alone decides that.",
        Trait.NEEDS_DEVICE,
    )
    op_packages: tuple[OpPackage, ...] = option(
        kinds.OP_PACKAGES,
        (),
        "Register op packages, and lower nodes of these types to their ops.",
        Trait.NEEDS_DEVICE,
    )
    dump_json_qnn_graph: bool = option(FLAG, False, "Write each QNN graph as JSON.", Trait.OBSERVES)
    json_qnn_graph_dir: Path | None = option(
        PATH,
        None,
        "The folder for those files; by default the current one.",
        Trait.OBSERVES,
        Trait.WRITES_FOLDER,
    )
    offload_graph_io_quantization: bool = option(
        FLAG,
        True,
        "Leave the quantizing of model inputs, and the dequantizing of outputs, to the CPU "
        "provider. Off when CPU fallback is disabled.",
    )
    profiling_level: str = option(
        choice("off", "basic", "detailed", "optrace"),
        "off",
        "`basic` has the compiler's estimates and each run's totals; `detailed` adds each op. "
        "`optrace` is taken as `detailed`.",
        Trait.OBSERVES,
    )
    profiling_file_path: Path | None = option(
        PATH,
        None,
        "A CSV file, in Qualcomm's format, that profile events are appended to.",
        Trait.OBSERVES,
        Trait.WRITES_FILE,
    )
    qnn_saver_path: Path | None = option(
        PATH,
        None,
        "Send the calls to Qualcomm's Saver at this path. The backend only validates.",
        Trait.OBSERVES,
    )
    saver_dir: Path | None = option(
        PATH, None, "Record the session, live, in this folder.", Trait.OBSERVES, Trait.WRITES_FOLDER
    )
    cpu_nodes: tuple[str, ...] = option(
        NAMES, (), "Node names or op types to keep on the CPU. `*` matches any text."
    )
    keep_small_partitions: bool = option(
        FLAG, False, "Send even a few cheap nodes between CPU nodes to the NPU."
    )
    barrier_nodes: tuple[str, ...] = option(
        NAMES, (), "Nodes, named likewise, whose QNN ops the backend must fuse with no other."
    )
    float_nodes: tuple[str, ...] = option(
        NAMES, (), "Quantized nodes, named likewise, to compute in float on the NPU."
    )
    separate_nodes: tuple[str, ...] = option(
        NAMES, (), "Nodes, named likewise, that each get a QNN graph of their own."
    )
    scaled_nodes: tuple[str, ...] = option(
        SCALED_NAMES,
        (),
        "Nodes, named likewise, whose results would overflow. With `:8`, the NPU holds them at "
        "2^-8 of their values.",
    )
    verify: str | None = option(
        choice("auto", "first", "always", "off"),
        None,
        "[Which runs](self-check.md) to compare with the CPU provider, and to repair if they "
        "differ. By default `auto`, or with `debug=1` `always`.",
        Trait.NOT_IN_KEY,
    )
    repair_seconds: int = option(
        integer("seconds"),
        120,
        "How long to search for the nodes that make a graph wrong, before it goes to the CPU.",
        Trait.NOT_IN_KEY,
    )
    fault_dir: Path | None = option(
        PATH,
        None,
        "Write a small dump that shows each fault of the backend into this folder.",
        Trait.NOT_IN_KEY,
        Trait.OBSERVES,
        Trait.WRITES_FOLDER,
    )
    worker_process: bool = option(
        FLAG,
        True,
        "Finalize graphs in a child process, and on the emulator make first runs there.",
        Trait.NOT_IN_KEY,
    )
    backend_timeout_seconds: int = option(
        integer("seconds"),
        0,
        "After how long the worker process is taken to hang; 0 goes by the graph's size, from 30.",
        Trait.NOT_IN_KEY,
    )
    finalize_search_seconds: int = option(
        integer("seconds"),
        120,
        "How long to search for the nodes that keep a graph from compiling.",
    )
    dynamic_shapes: bool = option(
        FLAG, True, "Take nodes with symbolic shapes, and compile for each shape at its first run."
    )
    max_shape_variants: int = option(
        integer("a count", least=1),
        8,
        "The shapes that a partition stays compiled for. The least recently used goes first.",
        Trait.NOT_IN_KEY,
    )
    max_variant_mb: int = option(
        integer("megabytes", least=1),
        2048,
        "The most that a partition's compiled shapes hold together. The last two stay regardless.",
        Trait.NOT_IN_KEY,
    )
    shape_buckets: Buckets | None = option(
        kinds.BUCKETS,
        (),
        "The sizes that inputs are padded to, once their shapes keep changing.",
        Trait.NOT_IN_KEY,
    )
    precompile_shapes: tuple[dict[str, tuple[int, ...]], ...] = option(
        kinds.SHAPE_SETS,
        (),
        "Shapes to compile when the session opens, by dimension or by input.",
        Trait.NAMES_INPUTS,
    )
    cache_dir: Path | None = option(
        PATH,
        None,
        "Keep compiled graphs here, for later sessions.",
        Trait.NOT_IN_KEY,
        Trait.WRITES_FOLDER,
    )
    debug: bool = option(
        FLAG,
        False,
        "Check every run, and fail one that logs an error, or whose inputs or outputs are beyond "
        "half precision.",
        Trait.NOT_IN_KEY,
        Trait.OBSERVES,
    )
    rewrites: tuple[str, ...] = option(
        NAMES, (), "Optimizations to switch on (`name`) or off (`-name`); `-all` turns all off."
    )
    disable_quirks: tuple[str, ...] = option(
        NAMES, (), "Workarounds to switch off, or `all`, in order to study the backend's faults."
    )
    cache_limit_mb: int = option(
        integer("megabytes", least=1),
        4096,
        "The most that `cache_dir` holds. The least recently used entry goes first.",
        Trait.NOT_IN_KEY,
    )
    low_bit_weights: str = option(
        choice("fastest", "smallest"),
        "fastest",
        "The form for weights of a few bits, where the smallest is not the fastest.",
    )
    enable_block_quant_weight_optimization: bool = option(
        FLAG,
        False,
        "With quantized activations, round the scales of 4-bit blocks to LPBQ. That is faster, "
        "and less accurate.",
    )
    fuse_activations: bool = option(
        FLAG,
        True,
        "Let HTP run Gelu and the like inside the op before them. 0 is more exact, and slower.",
    )
    enable_htp_fp16_clamp_overflow: bool = option(
        FLAG,
        False,
        "From v79 and SDK 2.49: saturate a half-precision Conv that would give NaN or infinity.",
        Trait.NEEDS_DEVICE,
    )
    enable_htp_spill_fill_buffer: bool = option(
        FLAG,
        False,
        "Let a model's partitions share one buffer for what does not fit on the chip. A compiled "
        "model keeps the setting.",
        Trait.NEEDS_DEVICE,
        Trait.NOT_IN_KEY,
    )
    enable_htp_shared_memory_allocator: bool = option(
        FLAG,
        False,
        "Pass tensors in [shared memory](devices.md#shared-memory) to the NPU without a copy.",
        Trait.NEEDS_DEVICE,
        Trait.NOT_IN_KEY,
    )
    enable_htp_prepare_only: bool = option(
        FLAG, False, "Compile in the worker process without using NPU memory.", Trait.NEEDS_DEVICE
    )
    enable_htp_graph_splitting: bool = option(
        FLAG, False, "From SDK 2.51: let HTP cut a large graph into parts.", Trait.NEEDS_DEVICE
    )
    htp_graph_splitting_num_prepare_threads: int = option(
        integer("a count"),
        0,
        "Threads that compile those parts; 0 leaves it unset.",
        Trait.NEEDS_DEVICE,
    )
    extended_udma: bool = option(
        FLAG, False, "From v81: map weights beyond the NPU's 32-bit addresses.", Trait.NEEDS_DEVICE
    )
    htp_reused_io_limit_mb: int = option(
        integer("megabytes"),
        0,
        "The size of inputs and outputs, for HTP's estimate of memory when it loads a graph.",
        Trait.NEEDS_DEVICE,
        Trait.NOT_IN_KEY,
    )
    dump_qnn_ir_dlc: bool = option(
        FLAG, False, "Write each QNN graph as a DLC, for Qualcomm's tools.", Trait.OBSERVES
    )
    dump_qnn_ir_dlc_dir: Path | None = option(
        PATH,
        None,
        "The folder for those files; by default the current one.",
        Trait.OBSERVES,
        Trait.WRITES_FOLDER,
    )
    qnn_ir_backend_path: Path | None = option(PATH, None, "The library that writes them.")

    @property
    def dumps_graphs(self) -> bool:
        return self.dump_json_qnn_graph or self.dump_qnn_ir_dlc

    @property
    def verify_mode(self) -> str:
        return self.verify or ("always" if self.debug else "auto")

    def having(self, traits: Trait) -> dict[str, Any]:
        """The values of the options that have one of the traits."""
        chosen = (f for f in fields(self) if any(each in traits for each in f.metadata["traits"]))
        return {f.name: getattr(self, f.name) for f in chosen}

    def without(self, traits: Trait) -> Options:
        """With those options at their defaults."""
        return replace(self, **Options().having(traits))

    def as_text(self) -> dict[str, str]:
        """What `parse_options` reads as these options again, and without a warning."""
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return {key: KINDS[key].text(getattr(self, key)) for key in changed}


# Options of Qualcomm's provider that are accepted, with a warning, and why they have no effect.
NOT_IMPLEMENTED = {
    name: reason
    for names, reason in {
        "disable_file_mapped_weights": "weights are always copied to the NPU",
        "dump_qnn_ep_input_graph dump_qnn_ep_input_graph_dir": "ONNX Runtime's "
        "optimized_model_filepath writes that graph",
        "enable_dx12_shared_memory_allocator": "it is for the GPU backend, which is not supported",
        "enable_framework_op_trace framework_op_trace_dir": "`qnn-ep explain --json` has that map",
        "enable_htp_matmul_lut": "the backend's default holds; no SDK that was tried has it",
        "enable_htp_monolithic_lstm": "an LSTM is unrolled into plain ops",
        "enable_htp_prepare_and_load": "a graph from the worker process is always loaded so",
        "enable_vtcm_backup_buffer_sharing htp_share_resource_optimization": "it needs all "
        "binaries loaded in one call, and each partition is loaded by itself",
        "genie_log_level": "Genie is not used",
        "htp_bf16_enable": "no op is lowered to bfloat16",
        "num_graph_prepare_threads": "up to four partitions are finalized at once, by the cores",
        "op_affinity": "there is one backend; cpu_nodes keeps operators off it",
        "skip_backend_op_validation": "validation decides which nodes go to the NPU",
        "skip_qnn_version_check": "every QNN API from 2.27 on is accepted",
    }.items()
    for name in names.split()
}

KINDS: dict[str, Kind] = {f.name: f.metadata["kind"] for f in fields(Options)}


def parse_value(key: str, value: object, kind: Kind) -> Any:
    try:
        return kind.parse(value)
    except ValueError as error:
        raise OptionError(f"bad value '{value}' for option '{key}': {error}") from None


def switched_on(key: str, given: Iterable[str], known: Collection[str]) -> set[str]:
    """What a list such as `all,-name` leaves on. A later entry overrides an earlier one."""
    names: set[str] = set()
    for entry in given:
        name = entry.lower().removeprefix("-")
        if name != "all" and name not in known:
            hint = did_you_mean(name, [*known, "all"])
            raise OptionError(f"bad value '{entry}' for option '{key}'{hint}")
        meant = set(known) if name == "all" else {name}
        names = names - meant if entry.startswith("-") else names | meant
    return names


def options_as_text(given: Mapping[str, object]) -> dict[str, str]:
    """For ONNX Runtime to carry. `parse_options` then reads them as it would read `given`."""

    def text(key: str, value: object) -> str:
        kind = KINDS.get(key.strip().lower())
        if not kind or isinstance(value, str | int):
            return str(value)
        return kind.text(parse_value(key, value, kind))

    return {key: text(key, value) for key, value in given.items() if value is not None}


def parse_options(given: Mapping[str, object]) -> Options:
    """Each value is text or a Python value. None leaves an option at its default."""
    values, ignored = {}, []
    for raw_key, value in given.items():
        key = raw_key.strip().lower()
        if value is None or (isinstance(value, str) and value == "None" and key in KINDS):
            continue  # ONNX Runtime hands None over as text.
        if key in KINDS:
            values[key] = parse_value(key, value, KINDS[key])
        elif key in NOT_IMPLEMENTED:
            ignored.append(key)
        else:
            hint = did_you_mean(key, [*KINDS, *NOT_IMPLEMENTED])
            raise OptionError(f"unknown option '{raw_key}'{hint}")
    options = Options(**values)
    if options.backend_type and options.backend_path:
        raise OptionError("give the option 'backend_type' or 'backend_path', not both")
    if ignored:
        reasons = (f"{key} ({NOT_IMPLEMENTED[key]})" for key in sorted(ignored))
        message = f"qnn_ep ignores the option {', '.join(reasons)}"
        warnings.warn(message, QnnWarning, stacklevel=2)
    return options
