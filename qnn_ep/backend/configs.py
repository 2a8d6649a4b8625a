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
_CONTEXT_WEIGHT_SHARING = 1  # Among the custom options.
_DEVICE_SOC, _DEVICE_ARCH = 0, 1
_GRAPH_OPTIMIZATION, _GRAPH_PRECISION, _GRAPH_VTCM_MB = 1, 2, 3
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
    if target.is_htp and target.soc:
        configs.append(_device(_DEVICE_SOC, target.soc))
    if target.is_htp and target.arch:
        configs.append(_device(_DEVICE_ARCH, options.device_id, target.arch))
    return configs


def priority_config(priority: str) -> Config:
    return _CONTEXT_PRIORITY, CONTEXT_PRIORITIES[priority]


def context_configs(options: Options, target: Target, shares_weights: bool = False) -> list[Config]:
    configs = [_custom(_CONTEXT_WEIGHT_SHARING, "?", True)] if shares_weights else []
    if options.qnn_context_priority != "normal":
        configs.append(priority_config(options.qnn_context_priority))
    return configs if target.is_htp else []


def optimization_mode(options: Options, graph: Graph) -> int:
    return options.htp_graph_finalization_optimization_mode or graph.optimization_mode


def graph_configs(options: Options, target: Target, graph: Graph) -> list[Config]:
    configs = []
    if mode := optimization_mode(options, graph):
        configs.append(_custom(_GRAPH_OPTIMIZATION, "If", _OPTIMIZATION_FINALIZE_FLAG, mode))
    if options.enable_htp_fp16_precision:
        configs.append(_custom(_GRAPH_PRECISION, "I", _PRECISION_HALF))
    if options.vtcm_mb:
        configs.append(_custom(_GRAPH_VTCM_MB, "I", options.vtcm_mb))
    return configs if target.is_htp else []
