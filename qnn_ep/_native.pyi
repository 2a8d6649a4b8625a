from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

PROVIDER_NAME: str
VERSION: str

_Config: TypeAlias = tuple[int, int | bytes]
_Params: TypeAlias = Sequence[tuple[str, tuple[int, int] | Tensor]]

def release_free_memory() -> None: ...
def has_npu_file() -> bool: ...
def has_shared_memory() -> bool: ...
def refuse_forked_child() -> None: ...
def is_forked_child() -> bool: ...
def pack(source: Any, target: Any, /) -> None: ...
def take_log() -> list[tuple[int, str]]: ...
def describe_binary(
    system_library: str, binary: Any, /
) -> tuple[int, str, list[tuple[str, list[Tensor], list[Tensor]]], int]: ...

class Library:
    backend_id: int
    build_id: str
    api_version: tuple[int, int, int]
    backend_version: tuple[int, int, int]
    def __init__(self, path: str, /) -> None: ...
    def chip_info(self) -> tuple[int, int, int] | None: ...
    @staticmethod
    def from_provider(address: int, owner: object, /) -> Library: ...

class Quantization:
    def __init__(
        self,
        scales: Sequence[float],
        offsets: Sequence[int],
        axis: int | None,
        bits: int,
        block_size: Sequence[int],
        block_table: bytes,
        /,
    ) -> None: ...

class Tensor:
    name: str
    data_type: int
    shape: list[int]
    def __init__(
        self,
        name: str,
        kind: int,
        data_type: int,
        shape: Sequence[int],
        quantization: Quantization | None,
        /,
    ) -> None: ...
    def hold(self, data: bytes, /) -> None: ...
    def borrow(self, address: int, size: int, /) -> None: ...

class Backend:
    takes_turns: bool
    def __init__(self, library: Library, log_level: int, /) -> None: ...
    def validate(
        self,
        name: str,
        package: str,
        op: str,
        params: _Params,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        /,
    ) -> None: ...
    def set_log_level(self, level: int, /) -> None: ...
    def register_op_package(self, path: str, symbol: str, target: str, /) -> None: ...

class Device:
    uses_shared_memory: bool
    def __init__(self, backend: Backend, configs: Sequence[_Config], /) -> None: ...

class PowerVote:
    id: int
    def __init__(self, device: Device, device_id: int, /) -> None: ...
    def set(self, configs: Sequence[bytes], /) -> None: ...

class Context:
    address: int
    def __init__(self, device: Device, configs: Sequence[_Config], binary: Any, /) -> None: ...
    def set_config(self, configs: Sequence[_Config], /) -> None: ...
    def reload_on_restart(
        self, configs: Callable[[], Sequence[_Config]], read_binary: Callable[[], Any], /
    ) -> None: ...
    def binary(self) -> bytes: ...

class Graph:
    def __init__(
        self,
        context: Context,
        name: str,
        configs: Sequence[_Config],
        profile_level: int,
        is_stored: bool,
        /,
    ) -> None: ...
    def add_tensor(self, tensor: Tensor, data: Any, /) -> None: ...
    def add_node(
        self,
        name: str,
        package: str,
        op: str,
        params: _Params,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        /,
    ) -> None: ...
    def finalize(self) -> None: ...
    def take_events(self) -> list[tuple[int, int, int, int, str]]: ...

class Port:
    def __init__(
        self,
        index: int,
        label: str,
        shape: Sequence[int],
        element_type: int,
        stored_type: int,
        tensor: Tensor | None,
        fixed: bytes | None,
        /,
    ) -> None: ...

class Checks:
    def __init__(
        self, *, int32_range: bool, saturation: bool, half_range: bool, quiet_log: bool
    ) -> None: ...

class Program:
    def __init__(
        self,
        graph: Graph | None,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        checks: Checks,
        /,
    ) -> None: ...
    def run(self, inputs: list[Any], /) -> list[bytearray]: ...

_NamedSlots: TypeAlias = Sequence[tuple[str, int]]
_TypedArray: TypeAlias = tuple[int, Any]

class Step:
    @staticmethod
    def gather(data: int, indices: Mapping[int, int], result: int, /) -> Step: ...
    @staticmethod
    def concat(parts: Sequence[int], axis: int, result: int, /) -> Step: ...
    @staticmethod
    def scatter(
        data: int, indices: int, updates: int, kept: int | None, result: int, /
    ) -> Step: ...
    @staticmethod
    def unbound(pairs: Sequence[tuple[int, int]], /) -> Step: ...
    @staticmethod
    def cpu(model: bytes, inputs: _NamedSlots, outputs: _NamedSlots, threads: int, /) -> Step: ...
    @staticmethod
    def sizes(
        model: bytes, inputs: _NamedSlots, outputs: _NamedSlots, by_value: Sequence[int], /
    ) -> Step: ...
    @staticmethod
    def graph(
        program: Program, inputs: Sequence[int], outputs: Sequence[int], may_overwrite: bool, /
    ) -> Step: ...
    @staticmethod
    def guarded(steps: Sequence[Step], guard: Guard | None, in_doubt: Step, /) -> Step: ...
    @staticmethod
    def constant(array: _TypedArray, slot: int, /) -> Step: ...
    @staticmethod
    def python(
        function: Callable[[list[Any]], list[_TypedArray] | None],
        inputs: Sequence[int],
        outputs: Sequence[int],
        /,
    ) -> Step: ...

def take_reading(array: _TypedArray, rows: bytes, /) -> tuple[int, float, float, float]: ...

class Guard:
    def __init__(
        self,
        probes: Sequence[tuple[int, bytes]],
        trusted: Sequence[Sequence[tuple[int, float, float]]],
        input_limits: Sequence[tuple[int, float, float]],
        watches: Sequence[tuple[int, float, float]],
        spot_check: tuple[int, float, float],
        /,
    ) -> None: ...

class Accepted:
    def __init__(
        self,
        slot: int,
        element_type: int,
        least: Sequence[int],
        most: Sequence[int],
        fixed: bytes | None,
        /,
    ) -> None: ...

class Runner:
    def __init__(
        self,
        key: int,
        accepted: Sequence[Accepted],
        steps: Sequence[Step],
        slot_count: int,
        outputs: Sequence[int],
        /,
    ) -> None: ...

class RunnerTable:
    keys: list[int]
    version: int
    def put(self, runner: Runner, /) -> None: ...
    def remove(self, key: int, /) -> None: ...

class Monitor:
    runs: int
    def listen(self, on: bool, /) -> None: ...
    def register_value(
        self, key: str, value: str, vote: PowerVote | None, configs: Sequence[bytes], /
    ) -> None: ...
    def release_when_idle(
        self, vote: PowerVote, high: Sequence[bytes], idle: Sequence[bytes], /
    ) -> None: ...
    def forget(self) -> None: ...
