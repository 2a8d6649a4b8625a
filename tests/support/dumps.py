"""Dumps for the Saver's tests: recorded ones, and ones written call by call."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np

import qnn_ep
from qnn_ep.saver.piece import Piece
from qnn_ep.saver.trace import Blob, Call, Config, Library, Op, Tensor, TensorType, Trace
from qnn_ep.saver.values import FLOAT32
from qnn_ep.saver.writer import write_dump
from support.checks import open_session
from support.model import Model, normal

VERSION_1 = Path(__file__).parents[1] / "saver" / "version_1"
VARIABLE = "ORT_UNIT_TEST_ENABLE_QNN_SAVER"


def small_model(seed=0, name="x"):
    m = Model()
    x = m.Conv(m.input(normal(1, 3, 6, 6, seed=seed), name), normal(4, 3, 3, 3, seed=seed))
    m.Softmax(m.Relu(x), axis=1, outputs=["y"])
    return m


def record_model(model, folder, runs=1, **options):
    """Returns the outputs of the last run."""
    with qnn_ep.record(folder):
        session = open_session(model, **options)
        return [session.run(None, model.feed) for _ in range(runs)][-1]


class Graph:
    """QNN ops, for what our own provider would refuse to send."""

    def __init__(self):
        self.ops, self.contents, self._count = [], {}, 0

    def tensor(self, kind, dims, data_type=FLOAT32, **more):
        self._count += 1
        return Tensor(f"t{self._count}", int(kind), data_type, tuple(dims), self._count, **more)

    def input(self, array):
        tensor = self.tensor(TensorType.INPUT, array.shape)
        self.contents[tensor.of] = Blob.of(array.tobytes())
        return tensor

    def constant(self, array, data_type=FLOAT32):
        return self.tensor(TensorType.STATIC, array.shape, data_type, data=Blob.of(array.tobytes()))

    def op(self, kind, *inputs, dims=None, params=(), name=None):
        output = self.tensor(TensorType.INTERNAL, dims or inputs[0].dims)
        name = f"{name or kind}#{len(self.ops)}"
        self.ops.append(Op(name, "qti.aisw", kind, tuple(params), inputs, (output,)))
        return output

    def filler(self, x, count):
        """Harmless ops."""
        for index in range(count):
            bias = self.constant(normal(x.dims[-1], seed=self._count, scale=0.5))
            x = self.op("Tanh", x) if index % 2 else self.op("ElementWiseAdd", x, bias)
        return x

    def trace(self):
        setup = (
            Call(1, "logCreate", level=1),
            Call(2, "backendCreate", log=1),
            Call(3, "deviceCreate", log=1, configs=(Config(0, custom=(0, 0, 60)),)),
            Call(4, "contextCreate", backend=2, device=3),
            Call(5, "graphCreate", context=4, name="secret graph"),
        )
        source = Trace(VERSION_1, (Library(6, computes=False),), ())
        piece = Piece(source, setup, 5, (), runs=True, contents=self.contents)
        return piece.keeping(self.ops).to_trace()

    def write(self, folder):
        return write_dump(self.trace(), folder)


def crashing_graph():
    """HTP dies of SIGFPE when it finalizes a graph with an empty tensor."""
    g = Graph()
    g.filler(g.input(normal(2, 8)), 3)
    g.op("Relu", g.input(np.zeros((0, 4), "f4")), name="empty")
    g.filler(g.input(normal(2, 8)), 3)
    return g


def graph_with_a_repeated_name():
    g = Graph()
    x = g.filler(replace(g.input(normal(2, 8)), name="twice"), 4)
    g.op("ElementWiseAdd", x, replace(g.constant(normal(8)), name="twice"))
    return g


def with_call(trace, function, **changes):
    """`trace` with its first call to `function` changed."""
    first = next(call for call in trace.calls if call.function == function)
    return replace(
        trace, calls=tuple(replace(c, **changes) if c is first else c for c in trace.calls)
    )


def records(folder):
    return [json.loads(line) for line in (folder / "trace.jsonl").read_bytes().splitlines()]


def make(folder, *flags):
    """Build a dump by its Makefile, with every warning an error."""
    strict = "CFLAGS=-std=c11 -Wall -Wextra -pedantic -Werror " + " ".join(flags)
    subprocess.run(["make", "-s", strict], cwd=folder, check=True)
    return folder / "saver_output"


def run_program(program, *arguments, cwd=None):
    words = [program, *map(str, arguments)]
    return subprocess.run(
        words, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=120
    )
