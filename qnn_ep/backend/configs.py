"""The options as HTP's device, context and graph configs."""

from __future__ import annotations

import struct
from typing import TypeAlias

from qnn_ep.ir.graph import Graph
from qnn_ep.ir.target import Target
from qnn_ep.options import CONTEXT_PRIORITIES, Options

Config: TypeAlias = tuple[int, int | bytes]

_CUSTOM = 0
_CONTEXT_PRIORITY = 1
# The rest are HTP's own.
_CONTEXT_WEIGHT_SHARING, _CONTEXT_GROUP, _CONTEXT_PREPARE_ONLY = 1, 2, 7
_CONTEXT_EXTENDED_UDMA, _CONTEXT_REUSED_IO_LIMIT = 11, 17
_CONTEXT_GRAPH_SPLITTING, _CONTEXT_SPLITTING_THREADS = 22, 26
_DEVICE_SOC, _DEVICE_ARCH = 0, 1
_GRAPH_OPTIMIZATION, _GRAPH_PRECISION, _GRAPH_VTCM_MB = 1, 2, 3
_GRAPH_ACTIVATION_FUSION, _GRAPH_CLAMP_OVERFLOW = 15, 20
_PRECISION_HALF = 1
_OPTIMIZATION_FINALIZE_FLAG = 3


def _custom(option: int, layout: str, *values: float) -> Config:
    return _CUSTOM, struct.pack(f"<I4x{layout}", option, *values)


def _device(option: int, *values: int) -> Config:
    # SDKs up to 2.36 read the payload at offset 4 and those from 2.47 at 8. The first value goes
    # in both places, which serves either for the SoC.
    return _CUSTOM, struct.pack(f"<II{len(values)}I", option, values[0], *values)


def device_configs(options: Options, target: Target) -> list[Config]:
    configs = []
    # A device knows its own chip.
    if target.is_htp and target.soc and (options.soc_model or target.is_emulated):
        configs.append(_device(_DEVICE_SOC, target.soc))
    if target.is_htp and target.arch:
        configs.append(_device(_DEVICE_ARCH, options.device_id, target.arch))
    return configs


def priority_config(priority: str) -> Config:
    return _CONTEXT_PRIORITY, CONTEXT_PRIORITIES[priority]


def _priority_configs(options: Options) -> list[Config]:
    priority = options.qnn_context_priority
    return [] if priority == "normal" else [priority_config(priority)]


def _switched_on(*settings: tuple[int, bool]) -> list[Config]:
    return [_custom(option, "?", True) for option, is_on in settings if is_on]


def building_configs(
    options: Options, target: Target, *, shares_weights: bool = False, will_run: bool = True
) -> list[Config]:
    """For a new context."""
    configs = _priority_configs(options) + _switched_on(
        (_CONTEXT_WEIGHT_SHARING, shares_weights),
        (_CONTEXT_PREPARE_ONLY, options.enable_htp_prepare_only and not will_run),
        (_CONTEXT_EXTENDED_UDMA, options.extended_udma),
        (_CONTEXT_GRAPH_SPLITTING, options.enable_htp_graph_splitting),
    )
    threads = options.htp_graph_splitting_num_prepare_threads
    if threads and options.enable_htp_graph_splitting:
        configs.append(_custom(_CONTEXT_SPLITTING_THREADS, "I", threads))
    return configs if target.is_htp else []


def loading_configs(options: Options, target: Target) -> list[Config]:
    """For a context from a binary."""
    configs = _priority_configs(options)
    if options.htp_reused_io_limit_mb and target.is_on_device:  # The emulator refuses it.
        configs.append(_custom(_CONTEXT_REUSED_IO_LIMIT, "Q", options.htp_reused_io_limit_mb))
    return configs if target.is_htp else []


def spill_fill_config(first_context: int, size: int) -> Config:
    """Joins the group of the context at this address, or with 0 starts one."""
    return _custom(_CONTEXT_GROUP, "QQ", first_context, size)


def running_configs(options: Options, target: Target) -> list[Config]:
    """A binary does not keep these of a graph's configs."""
    clamps = options.enable_htp_fp16_clamp_overflow and target.is_htp
    return _switched_on((_GRAPH_CLAMP_OVERFLOW, clamps))


def optimization_mode(options: Options, graph: Graph) -> int:
    return options.htp_graph_finalization_optimization_mode or graph.optimization_mode


def graph_configs(options: Options, target: Target, graph: Graph) -> list[Config]:
    configs = running_configs(options, target)
    if not options.fuse_activations:
        configs.append(_custom(_GRAPH_ACTIVATION_FUSION, "?", False))
    if mode := optimization_mode(options, graph):
        configs.append(_custom(_GRAPH_OPTIMIZATION, "If", _OPTIMIZATION_FINALIZE_FLAG, mode))
    if options.enable_htp_fp16_precision:
        configs.append(_custom(_GRAPH_PRECISION, "I", _PRECISION_HALF))
    if target.known_vtcm_mb:  # Unasked, HTP takes 4 MB of however many it has.
        configs.append(_custom(_GRAPH_VTCM_MB, "I", target.known_vtcm_mb))
    return configs if target.is_htp else []
