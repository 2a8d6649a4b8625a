"""One graph of a trace, taken out so that its ops can be dropped or changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qnn_ep.errors import InputError
from qnn_ep.saver import values
from qnn_ep.saver.trace import CREATORS, Blob, Buffer, Call, Op, Tensor, TensorType, Trace


def map_op(op: Op, change: Callable[[Tensor], Tensor]) -> Op:
    params = tuple(replace(p, tensor=change(p.tensor)) if p.tensor else p for p in op.params)
    return replace(
        op,
        params=params,
        inputs=tuple(map(change, op.inputs)),
        outputs=tuple(map(change, op.outputs)),
    )


@dataclass(frozen=True, slots=True)
class Piece:
    """Tensors are told apart by their `of`, which stays what it was in `source`."""

    source: Trace
    setup: tuple[Call, ...]  # All that the graph needs before its first tensor.
    graph: int
    ops: tuple[Op, ...]
    unused: tuple[Tensor, ...] = ()  # Created, though no op reads or writes them.
    profile: int = 0
    runs: bool = False
    contents: Mapping[int, Blob] = field(default_factory=dict)  # Fed to whatever is an input.
    expected: Mapping[int, Blob] = field(default_factory=dict)

    def tensors(self) -> dict[int, Tensor]:
        found = [*(tensor for op in self.ops for tensor in op.tensors()), *self.unused]
        return {tensor.of: tensor for tensor in found if tensor.of}

    def of_type(self, kind: TensorType) -> list[Tensor]:
        return [tensor for tensor in self.tensors().values() if tensor.type == kind]

    def map(self, change: Callable[[Tensor], Tensor]) -> Piece:
        ops = tuple(map_op(op, change) for op in self.ops)
        return replace(self, ops=ops, unused=tuple(map(change, self.unused)))

    def keeping(self, ops: Sequence[Op], *, expose_all: bool = False) -> Piece:
        """What the other ops produced becomes an input, and what only they read an output."""
        read = {tensor.of for op in ops for tensor in op.inputs}
        written = {tensor.of for op in ops for tensor in op.outputs}

        def retype(tensor: Tensor) -> Tensor:
            if tensor.type not in (TensorType.INTERNAL, TensorType.OUTPUT) or not tensor.of:
                return tensor
            if tensor.of not in written:
                return replace(tensor, type=int(TensorType.INPUT))
            if expose_all or tensor.of not in read:
                return replace(tensor, type=int(TensorType.OUTPUT))
            return tensor

        return replace(self, ops=tuple(map_op(op, retype) for op in ops))

    def ancestors(self, tensor: Tensor) -> list[Op]:
        needed, ops = {tensor.of}, []
        for op in reversed(self.ops):
            if any(output.of in needed for output in op.outputs):
                needed.update(operand.of for operand in op.inputs)
                ops.append(op)
        return ops[::-1]

    def to_trace(self, rtol: float = -1, atol: float = -1) -> Trace:
        """Calls that build and finalize the graph, and run it if `runs`. All are to succeed."""
        calls = list(self.setup)
        created: dict[int, int] = {}

        def add(function: str, **members: Any) -> None:
            calls.append(Call(calls[-1].number + 1, function, graph=self.graph, **members))

        def renumber(tensor: Tensor) -> Tensor:
            if not tensor.of:
                return tensor
            if tensor.of not in created:
                created[tensor.of] = calls[-1].number + 1
                add("tensorCreateGraphTensor", tensor=replace(tensor, of=created[tensor.of]))
            return replace(tensor, of=created[tensor.of])

        def feed(tensor: Tensor) -> Buffer:
            data = self.contents.get(tensor.of)
            return Buffer(renumber(tensor), data.size if data else values.byte_size(tensor), data)

        def receive(tensor: Tensor) -> Buffer:
            expected = self.expected.get(tensor.of)
            return Buffer(renumber(tensor), values.byte_size(tensor), None, expected, rtol, atol)

        for tensor in self.unused:
            renumber(tensor)
        for op in self.ops:
            add("graphAddNode", op=map_op(op, renumber))
        add("graphFinalize", profile=self.profile)
        if self.runs:
            inputs = tuple(map(feed, self.of_type(TensorType.INPUT)))
            outputs = tuple(map(receive, self.of_type(TensorType.OUTPUT)))
            add("graphExecute", inputs=inputs, outputs=outputs, profile=self.profile)
        return replace(self.source, calls=tuple(calls))


def _setup_calls(trace: Trace, last: Call) -> tuple[Call, ...]:
    by_number = {call.number: call for call in trace.calls}
    handles: set[int] = set()
    pending = [last.graph, last.profile]
    while pending:
        if (number := pending.pop()) and number not in handles:
            handles.add(number)
            pending += (getattr(by_number[number], kind) for kind in CREATORS)
    return tuple(
        replace(call, library=0, status=call.status or 0)
        for call in trace.calls
        if call.number in handles
        or (
            call.function.endswith("SetConfig")
            and call.number < last.number
            and any(getattr(call, kind) in handles for kind in CREATORS)
        )
    )


def take_piece(trace: Trace, last: Call) -> Piece:
    """The graph of the call `last`, as it stood then, with that call's inputs if it is a run."""
    if not last.graph:
        raise InputError(f"{last.title} belongs to no graph, so there are no ops to remove")
    setup = _setup_calls(trace, last)
    if any(call.function == "graphRetrieve" for call in setup):
        raise InputError(
            "the graph came from a context binary, which does not show its ops;"
            " record a session from its creation, on the original model"
        )
    history = [
        call
        for call in trace.calls
        if call.graph == last.graph
        and ((call.number < last.number and call.status == 0) or call.number == last.number)
    ]
    ops = tuple(call.op for call in history if call.op)
    used = {tensor.of for op in ops for tensor in op.tensors()}
    source = Trace(
        trace.folder,
        (replace(trace.libraries[last.library], computes=False),),
        (),
        trace.sessions,
        trace.gaps,
    )
    return Piece(
        source,
        setup,
        last.graph,
        ops,
        unused=tuple(call.tensor for call in history if call.tensor and call.number not in used),
        profile=last.profile,
        runs=last.function == "graphExecute",
        contents={buffer.tensor.of: buffer.data for buffer in last.inputs if buffer.data},
    )
