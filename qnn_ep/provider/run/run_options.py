"""The options that are given with a run, or set on an open session."""

from __future__ import annotations

from qnn_ep import _native
from qnn_ep._util.text import did_you_mean
from qnn_ep.backend import power
from qnn_ep.errors import OptionError
from qnn_ep.options import KINDS, choice, parse_value

WORKLOAD_TYPE = "ep.dynamic.workload_type"
WORKLOADS = choice("default", "efficient")
_LATENCY = "qnn.rpc_control_latency"
_MODES = ("qnn.htp_perf_mode", "qnn.htp_perf_mode_post_run", "ep.dynamic.qnn_htp_performance_mode")


def register_value(monitor: _native.Monitor, clocks: power.Power, key: str, value: str) -> None:
    """Tell the native side what a value stands for, so that later runs need no Python."""
    if key == _LATENCY:
        configs = power.latency_configs(parse_value(key, value, KINDS["rpc_control_latency"]))
    elif key in _MODES:
        mode = parse_value(key, value, KINDS["htp_performance_mode"])
        configs = power.mode_configs(mode, clocks.vote.id if clocks.vote else 0)
    else:
        raise OptionError(f"unknown option '{key}'{did_you_mean(key, [WORKLOAD_TYPE, *_MODES])}")
    monitor.register_value(key, value, clocks.vote, configs)
