"""One session's use of a backend."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from pickle import PickleBuffer
from typing import TYPE_CHECKING, TypeVar

from qnn_ep import _native
from qnn_ep._util.mapped_files import drop_pages
from qnn_ep._util.spill import spill
from qnn_ep.backend import configs, dlc, profile
from qnn_ep.backend.calls import ProgramSpec, Refused, Setup, build
from qnn_ep.backend.discovery import find_backend, find_system_library
from qnn_ep.backend.driver import why_unreachable
from qnn_ep.backend.executable import (
    Binary,
    BuildError,
    Executable,
    OpRecord,
    graph_calls,
    op_name,
    timeout_for,
)
from qnn_ep.backend.library import Library, forward_log, load_library, log_level
from qnn_ep.backend.program import Variant
from qnn_ep.backend.spill_fill import Member, Sharing
from qnn_ep.backend.status import (
    OUT_OF_MEMORY,
    BackendDied,
    CallError,
    OutsideFailure,
    WorkerHasNoDevice,
)
from qnn_ep.backend.validator import Validator
from qnn_ep.errors import BackendError, OptionError, QnnWarning
from qnn_ep.ir import chips
from qnn_ep.ir.graph import Graph
from qnn_ep.ir.target import Target
from qnn_ep.ir.tensor import Array
from qnn_ep.options import Options

if TYPE_CHECKING:
    from qnn_ep.backend.worker import WorkerCall

T = TypeVar("T")
# HTP keeps one SoC for the whole process: that of the last device created. A thread lets go of
# this lock while a worker finalizes its graph; see `_giving_way`.
_soc_lock = threading.RLock()
_selections = ContextVar("selections", default=0)  # How many times this thread holds the lock.
_open: weakref.WeakSet[Backend] = weakref.WeakSet()
_kept_graphs: ContextVar[dict[Executable, Graph] | None] = ContextVar("kept", default=None)


@contextmanager
def keeping_graphs() -> Iterator[dict[Executable, Graph]]:
    """Collects what this thread compiles. The weights are copied, to outlive ONNX Runtime's."""
    kept: dict[Executable, Graph] = {}
    token = _kept_graphs.set(kept)
    try:
        yield kept
    finally:
        _kept_graphs.reset(token)


def target_of(library: Library | None, options: Options) -> Target:
    """With Qualcomm's Saver, or with no library, graphs are made as for HTP."""
    kind = library.kind if library and library.kind != "saver" else "htp"
    version = library.native.api_version if library else (2, 0, 0)
    if kind != "htp":
        return Target(kind, api_version=version)
    is_on_device = bool(library and library.is_on_device)
    soc, vtcm_mb = options.soc_model, options.vtcm_mb
    if library and library.chip and not soc:
        soc, vtcm_mb = library.chip.number, vtcm_mb or library.chip.vtcm_mb
    if soc is None:
        soc = 0 if is_on_device else chips.EMULATED_BY_ARCHITECTURE[options.htp_arch]
    return Target(
        kind,
        soc,
        options.htp_arch,
        version,
        vtcm_mb,
        options.low_bit_weights,
        options.enable_block_quant_weight_optimization,
        is_on_device,
        options.fuse_activations,
    )


class Backend:
    """Validates on the library `validator`, and builds and runs on `executor`.

    The two differ when a Saver stands in for the backend, or in front of it. `worker` is the
    library that a worker process may load, to finalize graphs and to make their first runs.
    """

    def __init__(
        self,
        options: Options,
        validator: Library | None,
        executor: Library,
        worker: Library | None = None,
    ) -> None:
        self._worker = worker
        # A recording or a profile shows only the calls that this process makes.
        self.is_observed = executor is not validator or options.profiling_level != "off"
        self.options, self.library = options, validator or executor
        self.target = target_of(validator, options)
        self._validator = validator
        self.weight_files: Sequence[Path] = ()  # Those that ONNX Runtime has mapped.
        self.compiled: list[str] = []  # The names of the graphs so far.
        self._device_configs = configs.device_configs(options, self.target)
        self._validating_device: _native.Device | None = None
        self._spill_fill = Sharing()
        with _soc_lock:
            self.adopt_chip(self.target.soc, options.vtcm_mb)
            for library in filter(None, (validator, executor)):
                library.register(options.op_packages)
            self.device = self._create_device(executor)
            self.device.uses_shared_memory = _uses_shared_memory(options) and executor is validator
            _open.add(self)

    def adopt_chip(self, soc: int, vtcm_mb: int) -> None:
        """Set the chip that its graphs are compiled for. A `vtcm_mb` of 0 is all of the chip's."""
        with _soc_lock:
            self.vtcm_mb = vtcm_mb or chips.chip(soc).vtcm_mb
            self.chip = f"soc_model={soc} with {self.vtcm_mb} MB of VTCM"
            if self.target.is_emulated:
                _refuse_other_memory_size(self)

    def _create_device(self, library: Library) -> _native.Device:
        try:
            return _native.Device(library.backend, self._device_configs)
        except CallError as error:
            if library.chip and library.chip.number != self.target.soc:
                raise OptionError(
                    f"this device is {library.chip.name}, and cannot compile for soc_model="
                    f"{self.target.soc}; do that on x86-64 ({error})"
                ) from None
            if library.is_on_device:
                architecture = library.chip.architecture if library.chip else 0
                remedy = why_unreachable(library.path, architecture)
                raise OutsideFailure(f"cannot open the NPU: {remedy} ({error})") from None
            if not self._device_configs:
                raise
            chip = f"soc_model={self.target.soc} with htp_arch={self.target.arch}"
            raise OptionError(f"the backend does not accept {chip}: {error}") from None

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this session's SoC the process's, for validating and compiling."""
        with _soc_lock:
            token = _selections.set(_selections.get() + 1)
            try:
                self._select()
                yield
            finally:
                _selections.reset(token)
                forward_log()

    def _select(self) -> None:
        if self._validator:
            self._validator.backend.set_log_level(log_level())
            with suppress(OutsideFailure):  # A Saver needs no NPU, nor does validation.
                self._validating_device = self._create_device(self._validator)

    @contextmanager
    def _giving_way(self) -> Iterator[None]:
        """While this thread waits for a worker, other sessions may compile."""
        held = range(_selections.get())
        for _ in held:
            _soc_lock.release()
        try:
            yield
        finally:
            for _ in held:
                _soc_lock.acquire()
            if held:
                self._select()

    def validator(self) -> Validator:
        return Validator(self._validator.backend if self._validator else None)

    def new_context(self, *, shares_weights: bool = False) -> _native.Context:
        settings = configs.building_configs(
            self.options, self.target, shares_weights=shares_weights
        )
        return _native.Context(self.device, settings, None)

    def finalize_call(self, graph: Graph, name: str) -> WorkerCall | None:
        """None if there is no worker to finalize it."""
        if not self._worker:
            return None
        arguments = self._setup, name, configs.graph_configs(self.options, self.target, graph)
        return self._call_with(graph, "finalize", arguments)

    def estimate(self, graph: Graph, soc: int) -> tuple[int, int] | None:
        """Its cycles and uncosted ops. Only the emulator estimates them, for some chips."""
        if not self._worker or not self.target.is_emulated:
            return None
        target = Target("htp", soc, vtcm_limit=min(self.target.vtcm_mb, chips.chip(soc).vtcm_mb))
        setup = self._setup._replace(device_configs=configs.device_configs(self.options, target))
        arguments = setup, configs.graph_configs(self.options, target, graph)
        with suppress(Refused, BackendError), self._giving_way():
            events = dict(self._call_with(graph, "estimate", arguments).result())
            if profile.ESTIMATED_CYCLES in events:
                return events[profile.ESTIMATED_CYCLES], events.get(profile.UNCOSTED_OPS, 0)
        return None

    def _call_with(self, graph: Graph, function: str, arguments: object) -> WorkerCall:
        from qnn_ep.backend.worker import WorkerCall

        # With a longer optimization, the backend may search for many times as long.
        effort = 1 + 3 * configs.optimization_mode(self.options, graph)
        timeout = self.options.backend_timeout_seconds or timeout_for(graph) * effort

        def calls() -> Iterator[object]:
            yield from graph_calls(graph)
            drop_pages(self.weight_files)  # The worker has its own copy now.

        return WorkerCall(function, arguments, calls, timeout)

    def _do_without_worker(self, error: WorkerHasNoDevice) -> None:
        worker, self._worker = self._worker, None
        if worker:
            warn_of_no_worker(f"the worker process cannot open the NPU ({error})")

    def compile(
        self,
        graph: Graph,
        name: str,
        context: _native.Context | None = None,
        started: WorkerCall | None = None,
    ) -> Executable:
        """By default a graph has a context of its own, so that a failed one can be thrown away."""
        call = None if context else started or self.finalize_call(graph, name)
        if self.options.dump_json_qnn_graph:
            from qnn_ep.backend.json_graph import write_json

            write_json(graph, name, self.options.json_qnn_graph_dir or Path())
        ops = tuple(OpRecord(op_name(n, i), n.op.name, n.origin) for i, n in enumerate(graph.nodes))
        try:
            built = _retried(lambda: self._finalize(graph, name, context, call))
        except Refused as refusal:
            error, nodes = refusal.args
            raise BuildError(error, ops[nodes].origin if nodes < len(ops) else ()) from None
        except BackendDied as error:
            raise BuildError(error) from None
        self.compiled.append(name)
        built = replace(built, ops=ops, timeout=timeout_for(graph))
        if self.options.dump_qnn_ir_dlc:
            writer = load_library(find_backend(self.options.qnn_ir_backend_path or "ir"))
            dlc.write_dlc(writer, graph, name, self.options.dump_qnn_ir_dlc_dir or Path())
        if (kept := _kept_graphs.get()) is not None:
            kept[built] = graph.with_own_data()
        return built

    def _finalize(
        self, graph: Graph, name: str, context: _native.Context | None, call: WorkerCall | None
    ) -> Executable:
        if call:
            try:
                with self._giving_way():
                    binary = call.result()
                if not self.is_observed:
                    return self.load(binary, spill([binary], len(binary)))[name]
            except WorkerHasNoDevice as error:
                self._do_without_worker(error)
            except Refused:
                if not self.is_observed:
                    raise
        is_alone, context = context is None, context or self.new_context()
        level = profile.LEVELS[self.options.profiling_level]
        settings = configs.graph_configs(self.options, self.target, graph)
        native = _native.Graph(context, name, settings, level, False)
        tensors = build(native, graph_calls(graph))
        inputs, outputs = ({n: tensors[n] for n in edge} for edge in (graph.inputs, graph.outputs))
        weights = {x for node in graph.nodes for x in node.inputs if x.is_constant}
        # The backend keeps each weight twice: as it was given, and in its own layout.
        size = 2 * sum(x.size * x.stored_dtype.itemsize for x in weights)
        read_binary: Callable[[], Binary] = context.binary
        if is_alone and self.target.is_on_device and not self.is_observed:
            read_binary = spill([context.binary()], size)
            context.reload_on_restart(partial(list, self._setup.loading_configs), read_binary)
        return Executable(name, context, native, inputs, outputs, read_binary, size=size)

    def load(
        self, binary: Binary, read_again: Callable[[], Binary], spill_fill_bytes: int = 0
    ) -> dict[str, Executable]:
        """The graphs of a context binary, by name.

        `spill_fill_bytes` is the most that any binary of its model needs, if they are to share it.
        """
        setup, level = self._setup, profile.LEVELS[self.options.profiling_level]
        *_, graphs, needed = _native.describe_binary(
            setup.system_library, dlc.described_part(binary)
        )
        shares = spill_fill_bytes or self.options.enable_htp_spill_fill_buffer
        with self.selected():
            if shares and needed and self.target.is_on_device:  # The emulator has no such buffer.
                member = Member(
                    self._spill_fill, max(needed, spill_fill_bytes), setup.loading_configs
                )
                context = member.joined(partial(self._loaded, binary))
                context.reload_on_restart(member.configs_after_restart, read_again)
            else:
                context = self._loaded(binary, setup.loading_configs)
                context.reload_on_restart(partial(list, setup.loading_configs), read_again)
            return {
                name: Executable(
                    name,
                    context,
                    _native.Graph(context, name, setup.running_configs, level, True),
                    {tensor.name: tensor for tensor in inputs},
                    {tensor.name: tensor for tensor in outputs},
                    read_again,
                    size=len(binary) // len(graphs),
                )
                for name, inputs, outputs in graphs
            }

    def _loaded(self, binary: Binary, settings: Sequence[configs.Config]) -> _native.Context:
        try:
            return _native.Context(self.device, settings, binary)
        except CallError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            raise OutsideFailure(
                f"the NPU has no memory for {len(binary) >> 20} MiB more; close other sessions, or "
                f"lower max_shape_variants ({error})"
            ) from None

    def spill_fill_bytes(self, binary: Binary) -> int:
        return _native.describe_binary(self._setup.system_library, binary)[3]

    @property
    def runs_in_worker(self) -> bool:
        """The NPU is another processor, so a graph that crashes on a device is only an error."""
        return self._worker is not None and not self.target.is_on_device

    def run_untried(
        self, variant: Variant, spec: ProgramSpec, inputs: list[Array]
    ) -> list[bytearray]:
        """A run that may crash. Raises `BackendDied` or `CallError` if the graph is at fault."""
        built = variant.executable
        if built and self.runs_in_worker:
            from qnn_ep.backend.worker import WorkerCall

            def stream() -> list[PickleBuffer]:
                return [PickleBuffer(built.read_binary()), *(PickleBuffer(x.data) for x in inputs)]

            timeout = self.options.backend_timeout_seconds or built.timeout
            call = WorkerCall("run", (self._setup, built.name, spec), stream, timeout)
            try:
                return list(_retried(call.result))
            except WorkerHasNoDevice as error:
                self._do_without_worker(error)
        return _retried(lambda: variant.bind(spec).run(inputs))

    @property
    def _setup(self) -> Setup:
        path = (self._worker or self.library).path
        return Setup(
            str(path.absolute()),
            str(find_system_library(path)),
            log_level(),
            [(each.path, each.symbol, each.target) for each in self.options.op_packages],
            self._device_configs,
            configs.building_configs(self.options, self.target, will_run=False),
            configs.loading_configs(self.options, self.target),
            configs.running_configs(self.options, self.target),
        )


def warn_of_no_worker(reason: str) -> None:
    warnings.warn(
        f"{reason}, so graphs are compiled in this process, which a crash of the backend would "
        "end; worker_process=0 does the same without this warning",
        QnnWarning,
        stacklevel=2,
    )


def _uses_shared_memory(options: Options) -> bool:
    if options.enable_htp_shared_memory_allocator and not _native.has_shared_memory():
        raise OptionError(
            "enable_htp_shared_memory_allocator needs libcdsprpc, which cannot be loaded here"
        )
    return options.enable_htp_shared_memory_allocator


def _retried(attempt: Callable[[], T]) -> T:
    """A failure that is not the graph's gets a second attempt, and is then an `OutsideFailure`."""
    for _ in range(2):
        try:
            return attempt()
        except (OutsideFailure, CallError, Refused) as error:
            cause = error.args[0] if isinstance(error, Refused) else error
            if isinstance(cause, CallError) and not cause.is_outside_failure:
                raise
    raise OutsideFailure(str(cause))


def _refuse_other_memory_size(new: Backend) -> None:
    """The emulator has one block of on-chip memory. Resizing it breaks the graphs that are open."""

    def conflicts() -> list[str]:
        others = (other for other in _open if other.target.is_htp)
        return [other.chip for other in others if other.vtcm_mb != new.vtcm_mb]

    if conflicts():
        gc.collect()  # A session that is only waiting to be collected is not in the way.
    if found := conflicts():
        _open.discard(new)
        raise OptionError(
            f"a session on {new.chip} would break the open one on {found[0]}, because the "
            "emulator has one size of VTCM for a process; close it, or use another process"
        )
