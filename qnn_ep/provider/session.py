"""The provider of one session. native/plugin/provider.cpp calls it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from qnn_ep import _native
from qnn_ep.errors import QnnWarning
from qnn_ep.options import parse_options
from qnn_ep.passes.legalize import check_quirk_names
from qnn_ep.planner.plan import Plan, Refusal
from qnn_ep.planner.planner import Planner
from qnn_ep.provider.connection import Connection
from qnn_ep.provider.fused_node import FusedNode
from qnn_ep.runtime import profile
from qnn_ep.source import read_graph

OPTION_PREFIX = f"ep.{_native.PROVIDER_NAME.lower()}."
NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"


@dataclass
class Watch:
    """What happened in the provider while ONNX Runtime opened a session."""

    sessions: list[Session] = field(default_factory=list)
    error: BaseException | None = None


_thread = threading.local()


@contextmanager
def watching() -> Iterator[Watch]:
    """ONNX Runtime calls the provider on the thread that opens the session."""
    outer, _thread.watch = getattr(_thread, "watch", None), Watch()
    try:
        yield _thread.watch
    finally:
        _thread.watch = outer


def _report(error: BaseException) -> bool:
    """Hand an error to whoever is watching. False if nobody is."""
    watch: Watch | None = getattr(_thread, "watch", None)
    if watch and watch.error is None:
        watch.error = error
    return watch is not None


def open_session(config: Mapping[str, str]) -> Session:
    try:
        session = Session(config)
    except BaseException as error:
        if not _report(error):
            # Given `providers=[...]`, ONNX Runtime goes on without us.
            warnings.warn(f"qnn_ep cannot run this session: {error}", QnnWarning, stacklevel=2)
        raise
    if watch := getattr(_thread, "watch", None):
        watch.sessions.append(session)
    return session


class Session:
    def __init__(self, config: Mapping[str, str]) -> None:
        self.config = {k: v for k, v in config.items() if not k.startswith(OPTION_PREFIX)}
        self.given_options = {
            k.removeprefix(OPTION_PREFIX): v for k, v in config.items() if k not in self.config
        }
        allow_cpu = self.config.get(NO_CPU_FALLBACK) != "1"
        self.options = parse_options(self.given_options)
        check_quirk_names(self.options.disable_quirks)
        if not allow_cpu:
            self.options = replace(self.options, offload_graph_io_quantization=False)
        self.monitor = _native.Monitor()
        self.connection = Connection(self.options, self.given_options)
        self.plans: list[Plan] = []
        self.nodes: list[FusedNode] = []
        self._planner = Planner(self.connection.backend, allow_cpu=allow_cpu)
        self._failure: BaseException | None = None

    def claim(self, read: Callable[[], tuple[Any, ...]]) -> list[tuple[list[int], bool]]:
        """The positions of each partition's nodes, and whether it needs its constants later."""
        graph = read_graph(read())
        try:
            if self._failure is None:
                self.plans.append(self._planner.plan(graph))
        except BaseException as error:
            self._failure = error
            _report(error)
        if self._failure:
            # ONNX Runtime only logs an error here, but raises one from `compile`.
            free = [i for i, node in enumerate(graph.nodes) if not node.provider]
            return [(free[:1], False)] if free else []
        position = {node: index for index, node in enumerate(graph.nodes)}
        partitions = self.plans[-1].partitions
        return [([position[node] for node in p.nodes], p.is_dynamic) for p in partitions]

    def compile(
        self, signatures: Sequence[tuple[str, Sequence[str], Sequence[str]]]
    ) -> list[tuple[FusedNode, dict[str, int | bytes]]]:
        """For each fused node, what runs it and the attributes of its EPContext node."""
        if self._failure:
            raise self._failure
        owners = {name: p for p in self.plans[-1].partitions for name in p.outputs}
        nodes = [FusedNode(owners[outs[0]], ins, outs) for _, ins, outs in signatures]
        self.nodes += nodes
        self._write_profile()
        return [(node, {}) for node in nodes]

    def refusals(self) -> list[Refusal]:
        """The nodes left to the CPU provider, in the main graph and its subgraphs."""
        # A graph is planned again once ONNX Runtime has expanded function ops; the last plan holds.
        last = {(plan.graph.name, plan.graph.outputs): plan for plan in self.plans}
        return [refusal for plan in last.values() for refusal in plan.refusals]

    def take_events(self) -> list[profile.Event]:
        """The profile events since the last call, unless a file has taken them."""
        built = (variant.executable for node in self.nodes for variant in node.variants)
        return [event for each in built if each for event in profile.take_events(each)]

    def run_started(self) -> None:
        pass

    def run_ended(self) -> None:
        self._write_profile()

    def _write_profile(self) -> None:
        if self.options.profiling_level != "off" and self.options.profiling_file_path:
            profile.append_csv(self.options.profiling_file_path, self.take_events())
            self.monitor.listen(True)

    def close(self) -> None:
        for node in self.nodes:
            node.close()
        self.nodes, self.plans = [], []
        del self._planner
        self.connection.close()
