"""QNN's status codes, and the error that a failed call becomes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from qnn_ep.errors import BackendError

_NAMES = {
    "COMMON": {
        1000: "NOT_SUPPORTED", 1002: "MEM_ALLOC", 1003: "SYSTEM", 1004: "INVALID_ARGUMENT",
        1005: "OPERATION_NOT_PERMITTED", 1006: "PLATFORM_NOT_SUPPORTED",
        1007: "SYSTEM_COMMUNICATION", 1008: "INCOMPATIBLE_BINARIES", 1009: "LOADING_BINARIES",
        1010: "RESOURCE_UNAVAILABLE", 1011: "SYSTEM_COMMUNICATION_FATAL", 1100: "GENERAL",
    },
    "OP_PACKAGE": {3110: "VALIDATION_FAILURE"},
    "BACKEND": {
        4000: "CANNOT_INITIALIZE", 4002: "TERMINATE_FAILED", 4003: "NOT_SUPPORTED",
        4004: "INVALID_ARGUMENT", 4005: "OP_PACKAGE_NOT_FOUND",
        4006: "OP_PACKAGE_IF_PROVIDER_NOT_FOUND", 4007: "OP_PACKAGE_REGISTRATION_FAILED",
        4008: "OP_PACKAGE_UNSUPPORTED_VERSION", 4009: "OP_PACKAGE_DUPLICATE",
        4010: "INCONSISTENT_CONFIG", 4011: "INVALID_HANDLE", 4012: "INVALID_CONFIG",
    },
    "SAVER": {4950: "DUMMY_RETVALUE", 4951: "ALREADY_INITIALIZED"},
    "CONTEXT": {
        5000: "INVALID_ARGUMENT", 5001: "CTX_DOES_NOT_EXIST", 5002: "INVALID_HANDLE",
        5003: "NOT_FINALIZED", 5004: "BINARY_VERSION", 5005: "CREATE_FROM_BINARY",
        5006: "GET_BINARY_SIZE_FAILED", 5007: "GET_BINARY_FAILED", 5008: "BINARY_CONFIGURATION",
        5009: "SET_PROFILE", 5010: "INVALID_CONFIG", 5011: "BINARY_SUBOPTIMAL",
    },
    "GRAPH": {
        6000: "INVALID_ARGUMENT", 6001: "INVALID_HANDLE", 6002: "GRAPH_DOES_NOT_EXIST",
        6003: "INVALID_NAME", 6004: "INVALID_TENSOR", 6005: "INVALID_OP_CONFIG",
        6006: "SET_PROFILE", 6007: "UNCONNECTED_NODE", 6020: "CREATE_FAILED",
        6021: "OPTIMIZATION_FAILED", 6022: "FINALIZE_FAILED", 6023: "GRAPH_NOT_FINALIZED",
        6024: "GRAPH_FINALIZED", 6031: "ABORTED", 6032: "PROFILE_IN_USE", 6033: "TIMED_OUT",
    },
    "TENSOR": {
        7001: "INVALID_HANDLE", 7002: "DOES_NOT_EXIST", 7003: "ALREADY_EXISTS",
        7004: "INVALID_TENSOR_PARAM", 7005: "UNSUPPORTED_TENSOR_PARAM", 7006: "NAME_HASH_COLLISION",
    },
    "DEVICE": {
        14000: "INVALID_HANDLE", 14001: "INVALID_CONFIG", 14002: "HARDWARE_UNAVAILABLE",
        14003: "ASSOCIATED_TO_CONTEXT",
    },
    "SYSTEM_CONTEXT": {
        30000: "INVALID_HANDLE", 30001: "INVALID_ARGUMENT", 30002: "OPERATION_FAILED",
        30010: "MALFORMED_BINARY",
    },
}  # fmt: skip

# Level tags and source positions, which HTP puts before what it has to say.
_LOG_PREFIX = re.compile(r"^(\s*(<[A-Z]>|QnnDsp|\[?ERROR\]?:?|[\w.]+\.(cc|cpp|h):\d+:+))*\s*")
_LINES_SHOWN = 3
# The system, or the link to the NPU, has failed. MEM_ALLOC is not among them: HTP returns it for
# any graph that it cannot finalize.
OUT_OF_MEMORY = 1002
_OUTSIDE_FAILURES = (1003, 1007, 1010, 1011, 6031, 6033, 14002)


def status_name(code: int) -> str:
    if code == 0:
        return "QNN_SUCCESS"
    for component, names in _NAMES.items():
        if code in names:
            return f"QNN_{component}_ERROR_{names[code]}"
    return f"QNN_ERROR_{code}"


def summarize_log(lines: Sequence[str]) -> str:
    """The first few distinct lines, on one line: the cause comes before its consequences."""
    distinct = dict.fromkeys(" ".join(_LOG_PREFIX.sub("", line).split()) for line in lines)
    return "; ".join([line[:240] for line in distinct if line][:_LINES_SHOWN])


class CallError(BackendError):
    """A QNN call returned `status`. `log` holds the errors that the backend logged meanwhile."""

    def __init__(self, call: str, status: int, log: Sequence[str] = ()) -> None:
        super().__init__(call, status, tuple(log))
        self.call, self.status, self.log = call, status, tuple(log)

    def __str__(self) -> str:
        said = summarize_log(self.log)
        failure = f"{self.call} failed with {status_name(self.status)} ({self.status})"
        return f"{failure}: {said}" if said else failure

    @property
    def is_outside_failure(self) -> bool:
        return self.status in _OUTSIDE_FAILURES


class BackendDied(BackendError):
    """The backend crashed on a graph, or `hung`, in the worker process."""

    def __init__(self, message: str, *, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


class OutsideFailure(BackendError):
    """A failure that is not the graph's. No node is blamed for it, and nothing is cached."""


class WorkerHasNoDevice(BackendError):
    """The worker process failed before it saw the graph. The system may allow only one client."""
