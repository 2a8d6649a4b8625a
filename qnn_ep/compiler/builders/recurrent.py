"""RNN, GRU and LSTM, unrolled over time.

A step is many small ops, each of which costs HTP about the same, so their number is what counts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from qnn_ep.compiler.builders.matmul import linear
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import add, multiply, require_float, subtract
from qnn_ep.ir.chips import TILE_DEPTH

MAX_STEPS = 512
# Up to this many weights, multiplying each step's input is cheaper than adding its share of one
# product for all steps.
_FEW_INPUT_WEIGHTS = 1 << 18
_LIMITS = f"at most {MAX_STEPS} time steps, which are unrolled"
_PLAIN = {name.lower(): name for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")}
_WITH_PARAMETERS = {
    "elu": ("Elu", ("alpha",)),
    "hardsigmoid": ("HardSigmoid", ("alpha", "beta")),
    "leakyrelu": ("LeakyRelu", ("alpha",)),
}

Activation: TypeAlias = Callable[[Tensor], Tensor]
States: TypeAlias = Sequence[Tensor]


@dataclass(eq=False)
class _Cell:
    """One direction's parameters. The gates lie one after the other on the first axis."""

    b: Emitter
    x: Tensor  # [steps, batch, inputs]
    input_weights: Tensor
    input_bias: Tensor | None
    weights: Tensor  # For the hidden state.
    bias: Tensor | None
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: Activation

    def projections(self, bias: Tensor | None) -> Sequence[Tensor]:
        """For each step, what its input adds to the gates."""
        rows = self.b.reshape(self.x, (-1, self.x.shape[-1]))
        return self.b.split(linear(self.b, rows, self.input_weights, bias), self.x.shape[0], 0)

    def gate_sums(self) -> Callable[[int, Tensor], Tensor]:
        """The sums of all gates, as a function of the step and the hidden state."""
        b, w, r = self.b, self.input_weights, self.weights
        bias = self.bias and add(b, self.bias, self.input_bias)
        if w.size > _FEW_INPUT_WEIGHTS or not (w.is_constant and r.is_constant) or w.quantized:
            projected = self.projections(bias)
            return lambda t, h: add(b, projected[t], linear(b, h, r))
        joined, inputs = b.concat([r, w], 1), b.split(self.x, self.x.shape[0], 0)
        return lambda t, h: linear(b, b.concat([h, b.squeeze(inputs[t], 0)], 1), joined, bias)


Step: TypeAlias = Callable[[int, States], States]


def _activations(b: Emitter, names: Sequence[str], **values: Sequence[float]) -> list[Activation]:
    remaining, functions = {key: list(given) for key, given in values.items()}, []
    for name in names:
        op, keys = _WITH_PARAMETERS.get(name.lower(), (_PLAIN.get(name.lower(), ""), ()))
        require(op, f"the activation {name} is not supported")
        require(all(remaining[key] for key in keys), f"the parameters of {name} must be given")
        functions.append(partial(getattr(b.onnx, op), **{k: remaining[k].pop(0) for k in keys}))
    return list(functions)


def _row(b: Emitter, x: Tensor, index: int) -> Tensor:
    return b.squeeze(b.slice(x, 0, index, index + 1), 0)


def _widened(b: Emitter, x: Tensor, axis: int, hidden: int, units: int) -> Tensor:
    """With zeros after each run of `hidden` elements on the axis, so that it has `units`."""
    if units == hidden:
        return x
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    runs = b.reshape(x, (*before, -1, hidden, *after))
    zeros = b.full((*runs.shape[: axis + 1], units - hidden, *after), 0, x.dtype)
    return b.reshape(b.concat([runs, zeros], axis + 1), (*before, -1, *after))


def _unroll(
    b: Emitter,
    make_step: Callable[[_Cell], Step],
    defaults: Sequence[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **unknown: Any,
) -> list[Tensor]:
    """All hidden states, then the last of each state."""
    require(not unknown, f"attribute '{min(unknown, default='')}' is not supported")
    require_float(x)
    if layout:
        x, initial = b.moveaxis(x, 0, 1), [state and b.moveaxis(state, 0, 1) for state in initial]
    (steps, batch, _), directions, count = x.shape, w.shape[0], len(defaults)
    require(x.size and steps <= MAX_STEPS, f"1 to {MAX_STEPS} time steps are unrolled")
    names = activations or list(defaults) * directions
    functions = _activations(b, names, alpha=activation_alpha, beta=activation_beta)
    require(len(functions) >= count * directions, "the activations do not fit the directions")
    # A gate that starts inside a tile is costly to cut out. The added units have no weights.
    hidden = units = r.shape[2]
    if b.target.is_htp and hidden > TILE_DEPTH and r.is_constant and not r.quantized:
        units += -hidden % TILE_DEPTH
    widened = partial(_widened, b, hidden=hidden, units=units)
    w, r = widened(w, 1), widened(widened(r, 1), 2)
    bias, peepholes = (vector and widened(vector, 1) for vector in (bias, peepholes))
    initial = [state and widened(state, 2) for state in initial]
    zeros = b.full((batch, units), 0, x.dtype)

    def clipped(gate: Tensor) -> Tensor:
        return b.emit(Op.ReluMinMax, gate, min_value=-clip, max_value=clip) if clip else gate

    def while_running(t: int, new: Tensor, otherwise: Tensor) -> Tensor:
        if lengths is None:
            return new
        running = b.onnx.Greater(b.unsqueeze(lengths, 1), b.scalar(t, like=lengths))
        always = running.is_constant and running.value.all()
        return new if always else b.onnx.Where(running, new, otherwise)

    sequences, finals = [], []
    for d in range(directions):
        input_bias, own_bias = b.split(_row(b, bias, d), 2) if bias else (None, None)
        cell = _Cell(
            b, x, _row(b, w, d), input_bias, _row(b, r, d), own_bias,
            peepholes and _row(b, peepholes, d), functions[d * count : (d + 1) * count], clipped,
        )  # fmt: skip
        step = make_step(cell)
        states, outputs = [_row(b, state, d) if state else zeros for state in initial], {}
        for t in range(steps)[:: -1 if d or direction == "reverse" else 1]:
            new = step(t, states)
            outputs[t] = b.unsqueeze(while_running(t, new[0], zeros), 0)
            states = [while_running(t, *pair) for pair in zip(new, states, strict=True)]
        sequences.append(b.unsqueeze(b.concat([outputs[t] for t in range(steps)], 0), 1))
        finals.append([b.unsqueeze(while_running(0, state, zeros), 0) for state in states])
    y, last = b.concat(sequences, 1), [b.concat(parts, 0) for parts in zip(*finals, strict=True)]
    y, *last = (b.slice(each, -1, 0, hidden) for each in (y, *last))
    return [b.moveaxis(y, 2, 0), *(b.moveaxis(s, 1, 0) for s in last)] if layout else [y, *last]


@builder("RNN", since=7, limits=_LIMITS)
def rnn(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    def make_step(cell: _Cell) -> Step:
        sums = cell.gate_sums()
        return lambda t, states: [cell.activations[0](cell.clip(sums(t, states[0])))]

    return _unroll(b, make_step, ["Tanh"], x, w, r, bias, lengths, [initial_h], **attributes)


@builder("GRU", since=7, limits=_LIMITS)
def gru(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def make_step(cell: _Cell) -> Step:
        (f, g), split = cell.activations, 2 * cell.weights.shape[1]
        projected = cell.projections(cell.input_bias)
        # Every step shares these, so that the graph holds the weights once.
        for_gates, for_candidate = (
            (b.slice(cell.weights, 0, *span), cell.bias and b.slice(cell.bias, 0, *span))
            for span in ((0, split), (split, None))
        )

        def step(t: int, states: States) -> States:
            (h,) = states
            gates = add(b, b.slice(projected[t], 1, 0, split), linear(b, h, *for_gates))
            update, reset = (f(cell.clip(each)) for each in b.split(gates, 2))
            if linear_before_reset:
                recalled = multiply(b, linear(b, h, *for_candidate), reset)
            else:
                recalled = linear(b, multiply(b, reset, h), *for_candidate)
            candidate = g(cell.clip(add(b, b.slice(projected[t], 1, split, None), recalled)))
            return [add(b, candidate, multiply(b, update, subtract(b, h, candidate)))]

        return step

    defaults = ["Sigmoid", "Tanh"]
    return _unroll(b, make_step, defaults, x, w, r, bias, lengths, [initial_h], **attributes)


@builder("LSTM", since=7, limits=_LIMITS)
def lstm(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def make_step(cell: _Cell) -> Step:
        (f, g, squash), gate_sums = cell.activations, cell.gate_sums()

        def step(t: int, states: States) -> States:
            h, c = states
            sums = b.split(gate_sums(t, h), 4)

            def gate(index: int, seen: Tensor) -> Tensor:
                """In ONNX's order: input, output, forget."""
                peephole = cell.peepholes and b.split(cell.peepholes, 3)[index]
                return f(cell.clip(add(b, sums[index], peephole and multiply(b, seen, peephole))))

            admit = gate(0, c)
            forget = subtract(b, b.scalar(1, like=c), admit) if input_forget else gate(2, c)
            c = add(b, multiply(b, forget, c), multiply(b, admit, g(cell.clip(sums[3]))))
            return [multiply(b, gate(1, c), squash(c)), c]

        return step

    defaults, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_h, initial_c]
    return _unroll(b, make_step, defaults, x, w, r, bias, lengths, initial, peepholes, **attributes)
