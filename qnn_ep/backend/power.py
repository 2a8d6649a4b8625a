"""HTP's performance modes, as votes on its clocks and latencies."""

from __future__ import annotations

import struct
import warnings
from functools import cached_property

from qnn_ep import _native
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.status import CallError
from qnn_ep.errors import QnnWarning

_DCVS, _RPC_LATENCY, _RPC_POLLING = 1, 2, 3
_POWER_SAVER, _PERFORMANCE = 0x4, 0x10
_LONGEST_POLL_US = 9999
# Whether clocks may scale, the wake-up latency in microseconds, and the voltage corner.
_MODES = {
    "burst": (False, 40, 0xA0),
    "sustained_high_performance": (False, 40, 0xA0),
    "high_performance": (False, 100, 0x80),
    "balanced": (True, 1000, 0x70),
    "low_balanced": (True, 1000, 0x60),
    "high_power_saver": (True, 1000, 0x50),
    "power_saver": (True, 1000, 0x40),
    "low_power_saver": (True, 1000, 0x30),
    "extreme_power_saver": (True, 1000, 0x10),
}
_RELEASED_WHEN_IDLE, _IDLE = ("burst", "sustained_high_performance"), "low_power_saver"


def mode_configs(mode: str, vote_id: int) -> list[bytes]:
    if mode == "default":
        return []
    scales, latency, corner = _MODES[mode]
    policy = _POWER_SAVER if mode == "extreme_power_saver" else _PERFORMANCE
    # Each setting follows a flag that says it is set. The corners are the bus's, then the core's.
    corners = (1, corner, corner, corner)
    dcvs = struct.pack("<17I", _DCVS, vote_id, 1, scales, policy, 1, latency, 0, 0, *corners * 2)
    return [dcvs, struct.pack("<2I", _RPC_POLLING, _LONGEST_POLL_US if mode == "burst" else 0)]


def latency_configs(microseconds: int) -> list[bytes]:
    return [struct.pack("<2I", _RPC_LATENCY, microseconds)] if microseconds else []


class Power:
    def __init__(self, backend: Backend, monitor: _native.Monitor) -> None:
        self._backend, options = backend, backend.options
        if (options.htp_performance_mode != "default" or options.rpc_control_latency) and self.vote:
            configs = mode_configs(options.htp_performance_mode, self.vote.id)
            self.vote.set(configs + latency_configs(options.rpc_control_latency))
            if options.htp_performance_mode in _RELEASED_WHEN_IDLE:
                monitor.release_when_idle(self.vote, configs, mode_configs(_IDLE, self.vote.id))

    @cached_property
    def vote(self) -> _native.PowerVote | None:
        """None where the backend has no clocks to set."""
        if not self._backend.target.is_htp:
            return None
        try:
            return _native.PowerVote(self._backend.device, self._backend.options.device_id)
        except CallError as error:
            message = f"the performance mode and RPC latency have no effect here: {error}"
            warnings.warn(message, QnnWarning, stacklevel=2)
            return None
