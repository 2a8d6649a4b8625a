"""The worker process: it finalizes graphs and runs them, where a crash harms nobody.

Requests come pickled on standard input, and replies go to standard output. See `worker.py`.
Each call has three replies: that the worker is ready; None, or why it has no device; the result.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from qnn_ep import _native
from qnn_ep.backend.calls import ProgramSpec, Setup, build
from qnn_ep.backend.litter import litter
from qnn_ep.backend.status import CallError, WorkerHasNoDevice

# Long enough to stay from the opening of a model to its first run. Starting again is cheap.
_IDLE_SECONDS = 10
_HTP = 6  # Its backend id.


@cache
def _backend(path: str) -> _native.Backend:
    return _native.Backend(_native.Library(path), 1)


@cache
def _register(library: str, package: tuple[str, str, str]) -> None:
    _backend(library).register_op_package(*package)


def _device(setup: Setup) -> _native.Device:
    backend = _backend(setup.library)
    backend.set_log_level(setup.log_level)
    for package in setup.op_packages:
        _register(setup.library, package)
    return _native.Device(backend, setup.device_configs)


def finalize(
    stream: Iterable[Any], device: _native.Device, setup: Setup, name: str, configs: Sequence[Any]
) -> bytes:
    """`stream` has the calls. Returns the context binary."""
    try:
        context = _native.Context(device, setup.building_configs, None)
    except CallError as error:  # On a device, this can be the first call that reaches the NPU.
        raise WorkerHasNoDevice(str(error)) from None
    graph = _native.Graph(context, name, configs, 0, False)
    build(graph, stream)
    _native.release_free_memory()  # Writing the binary is what takes the most.
    return context.binary()


def estimate(
    stream: Iterable[Any], device: _native.Device, setup: Setup, configs: Sequence[Any]
) -> list[tuple[int, int]]:
    """`stream` has the calls. Returns the type and the value of each event of finalizing."""
    graph = _native.Graph(_native.Context(device, [], None), "estimate", configs, 1, False)
    build(graph, stream)
    return [(kind, value) for _, kind, _, value, _ in graph.take_events()]


def run(
    stream: Iterable[Any], device: _native.Device, setup: Setup, name: str, spec: ProgramSpec
) -> list[bytearray]:
    """`stream` has the context binary, and then the inputs."""
    binary, *inputs = stream
    backend_id, _, graphs, _ = _native.describe_binary(setup.system_library, binary)
    if backend_id == _HTP:
        litter(_native.Context(device, [], None))
    tensors = {x.name: x for each in graphs if each[0] == name for x in (*each[1], *each[2])}
    context = _native.Context(device, setup.loading_configs, binary)
    graph = _native.Graph(context, name, setup.running_configs, 0, True)
    return spec.native(graph, tensors).run(inputs)


_CALLS: dict[str, Callable[..., object]] = {x.__name__: x for x in (finalize, estimate, run)}


def _receive(messages: SimpleQueue[Any]) -> None:
    """The pipe ends when the parent does, however that happens, even if the backend hangs."""
    try:
        while True:
            messages.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _stream(messages: SimpleQueue[Any]) -> Iterator[Any]:
    while (message := messages.get()) is not None:
        yield message


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The backends print their progress.
    messages: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(messages,), daemon=True).start()

    def reply(message: object) -> None:
        pickle.dump(message, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    while True:
        reply("ready")
        try:
            function, (setup, *arguments) = messages.get(timeout=_IDLE_SECONDS)
        except Empty:
            os._exit(0)
        try:
            device = _device(setup)
        except Exception as error:
            reply(str(error))
            os._exit(0)
        reply(None)
        stream = _stream(messages)
        try:
            result: object = _CALLS[function](stream, device, setup, *arguments)
        except Exception as error:
            result = error.with_traceback(None)
        del device
        for _ in stream:  # What a failed call has left unread.
            pass
        _native.release_free_memory()
        reply((result, _native.take_log()))
        del result
