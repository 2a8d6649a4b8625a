"""The provider's options: one table of their keys, parsers, defaults and help."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeAlias

from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import OptionError, QnnWarning
from qnn_ep.ir.chips import SOC_NUMBERS, chip_named

Buckets: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]  # Sizes, by a dimension's name.


@dataclass(eq=False)
class Kind:
    """The values that an option takes. `parse` raises ValueError with what it expected."""

    values: str
    parse: Callable[[str], Any]


def choice(*names: str, result: Callable[[str], Any] = str) -> Kind:
    def parse(text: str) -> Any:
        if text.lower() not in names:
            raise ValueError(f"expected one of {', '.join(names)}{did_you_mean(text, names)}")
        return result(text.lower())

    return Kind(" ".join(f"`{name}`" for name in names), parse)


def integer(unit: str, least: int = 0) -> Kind:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,10}", text) or not least <= int(text) < 2**31:
            raise ValueError(f"expected {unit}, a whole number from {least}")
        return int(text)

    return Kind(unit, parse)


def _flag(text: str) -> bool:
    if text.lower() in ("1", "true", "on", "yes"):
        return True
    if text.lower() in ("0", "false", "off", "no"):
        return False
    raise ValueError("expected 0 or 1")


def _path(text: str) -> Path | None:
    """False and None reach us as text. A folder of such a name can be written `./None`."""
    if text.lower() == "true":
        raise ValueError("expected a path")
    return None if text.lower() in ("", "false", "none") else Path(text).expanduser()


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def parse_soc(text: str) -> int:
    text = text.strip()
    if "," in text:
        raise ValueError("a session has one SoC; `qnn-ep compile` takes --soc several times")
    if named := chip_named(text):
        return named.number
    if re.fullmatch(r"[0-9]{1,3}", text):
        return int(text)
    hint = did_you_mean(text, SOC_NUMBERS) or did_you_mean(f"Snapdragon {text}", SOC_NUMBERS)
    raise ValueError(f"expected a chip's product name, part or number{hint}")


def _arch(text: str) -> int:
    return int(_ARCHITECTURES.parse(text.lower().removeprefix("v")))


@dataclass(frozen=True, slots=True)
class OpPackage:
    op: str
    path: str
    symbol: str
    target: str

    @property
    def name(self) -> str:
        """Qualcomm's generator names a package's entry point after the package."""
        return self.symbol.removesuffix("InterfaceProvider")


def _op_packages(text: str) -> tuple[OpPackage, ...]:
    packages = []
    for entry in _names(text):
        parts = re.fullmatch(r"([^:]+):((?:[A-Za-z]:[\\/])?[^:]+):([^:]+):?([^:]*)", entry)
        if not parts:
            raise ValueError("expected OpType:Path:Symbol[:Target]")
        op, path, symbol, target = (part.strip() for part in parts.groups())
        packages.append(OpPackage(op, str(_path(path)), symbol, target))
    return tuple(packages)


def _shape_sets(text: str) -> tuple[dict[str, tuple[int, ...]], ...]:
    def entry(item: str) -> tuple[str, tuple[int, ...]]:
        name, _, sizes = item.rpartition("=")
        if not name.strip() or not re.fullmatch(
            r"[0-9]{1,9}(x[0-9]{1,9})*", sizes := sizes.replace(" ", "").lower()
        ):
            raise ValueError("expected sets like 'batch=1,tokens=32' or 'ids=1x32', joined by ';'")
        return name.strip(), tuple(map(int, sizes.split("x")))

    return tuple(dict(map(entry, _names(part))) for part in text.split(";") if part.strip())


def _buckets(text: str) -> Buckets | None:
    """None for off. Sizes that follow no name are under ""."""
    with suppress(ValueError):
        return () if text.lower() == "auto" or _flag(text) else None
    buckets: dict[str, tuple[int, ...]] = {}
    name = ""
    for item in _names(text.replace(";", ",")):
        given, _, sizes = item.rpartition("=")
        if not re.fullmatch(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8})*", sizes := sizes.strip().lower()):
            raise ValueError(
                "expected auto, off, or sizes like '64,128' or 'batch=8,tokens=64,128'"
            )
        name = given.strip() or name
        buckets[name] = (*buckets.get(name, ()), *map(int, sizes.split("x")))
    return tuple(buckets.items())


FLAG = Kind("`0` `1`", _flag)
PATH = Kind("path", _path)
NAMES = Kind("comma list", _names)
_ARCHITECTURES = choice("0", "68", "69", "73", "75", "79", "81", "85", "89")
CONTEXT_PRIORITIES = {
    "low": 0, "normal_low": 50, "normal": 100, "normal_high": 150,
    "high": 200, "high_plus": 300, "critical": 400, "critical_plus": 500,
}  # fmt: skip


def option(kind: Kind, default: Any, help: str, *, needs_device: bool = False) -> Any:
    """`needs_device` marks an option whose effect cannot be seen on the emulator."""
    return field(
        default=default, metadata={"kind": kind, "help": help, "needs_device": needs_device}
    )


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
        Kind("number or name", parse_soc),
        None,
        "The [chip](chips.md) to compile for: by default the device's own, and 60 on the emulator.",
    )
    htp_arch: int = option(
        Kind(_ARCHITECTURES.values, _arch), 0, "The least HTP architecture; 0 is the chip's own."
    )
    device_id: int = option(
        integer("an index"),
        0,
        "The device that `htp_arch` and power settings apply to.",
        needs_device=True,
    )
    vtcm_mb: int = option(
        integer("megabytes"), 0, "On-chip memory for each graph; 0 is the backend's default."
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
        needs_device=True,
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
        "The NPU's clocks while the session is open.",
        needs_device=True,
    )
    rpc_control_latency: int = option(
        integer("microseconds"),
        0,
        "How soon the host must wake for the NPU; 0 leaves it unset.",
        needs_device=True,
    )
    enable_htp_fp16_precision: bool = option(
        FLAG,
        False,
        "Ask for half precision. On the emulator the SoC alone decides that.",
        needs_device=True,
    )
    op_packages: tuple[OpPackage, ...] = option(
        Kind("`OpType:Path:Symbol[:Target]`, comma list", _op_packages),
        (),
        "Register op packages, and lower nodes of these types to their ops.",
        needs_device=True,
    )
    dump_json_qnn_graph: bool = option(FLAG, False, "Write each QNN graph as JSON.")
    json_qnn_graph_dir: Path | None = option(
        PATH, None, "The folder for those files; by default the current one."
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
    )
    profiling_file_path: Path | None = option(
        PATH, None, "A CSV file, in Qualcomm's format, that profile events are appended to."
    )
    qnn_saver_path: Path | None = option(
        PATH,
        None,
        "Send the calls to Qualcomm's Saver at this path. The backend only validates.",
    )
    saver_dir: Path | None = option(PATH, None, "Record the session, live, in this folder.")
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
    verify: str | None = option(
        choice("first", "always", "off"),
        None,
        "Which runs of each graph to compare with the CPU provider, and to repair if they differ: "
        "the `first`, or with `debug=1` `always`.",
    )
    repair_seconds: int = option(
        integer("seconds"),
        120,
        "How long to search for the nodes that make a graph wrong, before it goes to the CPU.",
    )
    fault_dir: Path | None = option(
        PATH, None, "Write a small dump that shows each fault of the backend into this folder."
    )
    worker_process: bool = option(
        FLAG, True, "Finalize graphs in a child process, and on the emulator make first runs there."
    )
    backend_timeout_seconds: int = option(
        integer("seconds"),
        0,
        "After how long the worker process is taken to hang; 0 goes by the graph's size, from 30.",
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
    )
    max_variant_mb: int = option(
        integer("megabytes", least=1),
        2048,
        "The most that a partition's compiled shapes hold together. The last two stay regardless.",
    )
    shape_buckets: Buckets | None = option(
        Kind("`auto` `off` `64,128` `batch=8,tokens=64,128`", _buckets),
        (),
        "The sizes that inputs are padded to, once their shapes keep changing.",
    )
    precompile_shapes: tuple[dict[str, tuple[int, ...]], ...] = option(
        Kind("`batch=1,tokens=32;ids=2x16`", _shape_sets),
        (),
        "Shapes to compile when the session opens, by dimension or by input.",
    )
    cache_dir: Path | None = option(PATH, None, "Keep compiled graphs here, for later sessions.")
    debug: bool = option(
        FLAG,
        False,
        "Check every run, and fail one that logs an error, or whose inputs or outputs are beyond "
        "half precision.",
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
        needs_device=True,
    )
    enable_htp_spill_fill_buffer: bool = option(
        FLAG,
        False,
        "Let a model's partitions share one buffer for what does not fit on the chip. A compiled "
        "model keeps the setting.",
        needs_device=True,
    )
    enable_htp_shared_memory_allocator: bool = option(
        FLAG,
        False,
        "Pass tensors in [shared memory](devices.md#shared-memory) to the NPU without a copy.",
        needs_device=True,
    )
    enable_htp_prepare_only: bool = option(
        FLAG, False, "Compile in the worker process without using NPU memory.", needs_device=True
    )
    enable_htp_graph_splitting: bool = option(
        FLAG, False, "From SDK 2.51: let HTP cut a large graph into parts.", needs_device=True
    )
    htp_graph_splitting_num_prepare_threads: int = option(
        integer("a count"),
        0,
        "Threads that compile those parts; 0 leaves it unset.",
        needs_device=True,
    )
    extended_udma: bool = option(
        FLAG, False, "From v81: map weights beyond the NPU's 32-bit addresses.", needs_device=True
    )
    htp_reused_io_limit_mb: int = option(
        integer("megabytes"),
        0,
        "The size of inputs and outputs, for HTP's estimate of memory when it loads a graph.",
        needs_device=True,
    )
    dump_qnn_ir_dlc: bool = option(
        FLAG, False, "Write each QNN graph as a DLC, for Qualcomm's tools."
    )
    dump_qnn_ir_dlc_dir: Path | None = option(
        PATH, None, "The folder for those files; by default the current one."
    )
    qnn_ir_backend_path: Path | None = option(PATH, None, "The library that writes them.")

    @property
    def dumps_graphs(self) -> bool:
        return self.dump_json_qnn_graph or self.dump_qnn_ir_dlc

    @property
    def verify_mode(self) -> str:
        return self.verify or ("always" if self.debug else "first")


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
        return kind.parse(str(value).strip())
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


def parse_options(given: Mapping[str, object]) -> Options:
    values, ignored = {}, []
    for raw_key, value in given.items():
        key = raw_key.strip().lower()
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
