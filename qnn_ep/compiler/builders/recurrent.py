"""RNN, GRU and LSTM, unrolled over time. The inputs of all steps are projected at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

from qnn_ep.compiler.builders.matmul import linear
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import add, multiply, require_float, subtract

MAX_STEPS = 512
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
    """One direction's recurrent parameters."""

    index: int
    weights: Tensor  # [gates * hidden, hidden]
    bias: Tensor | None
    activations: Sequence[Activation]
    clip: Activation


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


def _chunks(b: Emitter, x: Tensor, count: int, axis: int = -1) -> list[Tensor]:
    width = x.shape[axis] // count
    return [b.slice(x, axis, i * width, (i + 1) * width) for i in range(count)]


def _unroll(
    b: Emitter,
    step: Callable[[_Cell, Tensor, States], States],
    defaults: Sequence[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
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
    """All hidden states, then the last of each state. `step` gets the projected input."""
    require(not unknown, f"attribute '{min(unknown, default='')}' is not supported")
    require_float(x)
    if layout:
        x, initial = b.moveaxis(x, 0, 1), [state and b.moveaxis(state, 0, 1) for state in initial]
    (steps, batch, _), directions, count = x.shape, w.shape[0], len(defaults)
    require(x.size and steps <= MAX_STEPS, f"1 to {MAX_STEPS} time steps are unrolled")
    names = activations or list(defaults) * directions
    functions = _activations(b, names, alpha=activation_alpha, beta=activation_beta)
    require(len(functions) >= count * directions, "the activations do not fit the directions")
    zeros = b.full((batch, r.shape[2]), 0, x.dtype)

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
        input_bias, own_bias = _chunks(b, _row(b, bias, d), 2) if bias else (None, None)
        projected = linear(b, x, _row(b, w, d), input_bias)
        cell = _Cell(d, _row(b, r, d), own_bias, functions[d * count : (d + 1) * count], clipped)
        states, outputs = [_row(b, state, d) if state else zeros for state in initial], {}
        for t in range(steps)[:: -1 if d or direction == "reverse" else 1]:
            new = step(cell, _row(b, projected, t), states)
            outputs[t] = b.unsqueeze(while_running(t, new[0], zeros), 0)
            states = [while_running(t, *pair) for pair in zip(new, states, strict=True)]
        sequences.append(b.unsqueeze(b.concat([outputs[t] for t in range(steps)], 0), 1))
        finals.append([b.unsqueeze(while_running(0, state, zeros), 0) for state in states])
    y, last = b.concat(sequences, 1), [b.concat(parts, 0) for parts in zip(*finals, strict=True)]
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
    def step(cell: _Cell, projected: Tensor, states: States) -> States:
        summed = add(b, projected, linear(b, states[0], cell.weights, cell.bias))
        return [cell.activations[0](cell.clip(summed))]

    return _unroll(b, step, ["Tanh"], x, w, r, bias, lengths, [initial_h], **attributes)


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
    @cache  # Every step shares these, so that the graph holds the weights once.
    def part(cell: _Cell, start: int, stop: int | None) -> tuple[Tensor, Tensor | None]:
        return b.slice(cell.weights, 0, start, stop), cell.bias and b.slice(
            cell.bias, 0, start, stop
        )

    def step(cell: _Cell, projected: Tensor, states: States) -> States:
        (h,), (f, g), split = states, cell.activations, 2 * r.shape[2]
        gates = add(b, b.slice(projected, 1, 0, split), linear(b, h, *part(cell, 0, split)))
        update, reset = _chunks(b, f(cell.clip(gates)), 2)
        if linear_before_reset:
            recalled = multiply(b, linear(b, h, *part(cell, split, None)), reset)
        else:
            recalled = linear(b, multiply(b, reset, h), *part(cell, split, None))
        candidate = g(cell.clip(add(b, b.slice(projected, 1, split, None), recalled)))
        return [add(b, candidate, multiply(b, update, subtract(b, h, candidate)))]

    return _unroll(b, step, ["Sigmoid", "Tanh"], x, w, r, bias, lengths, [initial_h], **attributes)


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
    def step(cell: _Cell, projected: Tensor, states: States) -> States:
        (h, c), (f, g, squash) = states, cell.activations
        sums = _chunks(b, add(b, projected, linear(b, h, cell.weights, cell.bias)), 4)

        def gate(index: int, seen: Tensor) -> Tensor:
            """In ONNX's order: input, output, forget."""
            peephole = peepholes and _chunks(b, _row(b, peepholes, cell.index), 3)[index]
            return f(cell.clip(add(b, sums[index], peephole and multiply(b, seen, peephole))))

        admit = gate(0, c)
        forget = subtract(b, b.scalar(1, like=c), admit) if input_forget else gate(2, c)
        c = add(b, multiply(b, forget, c), multiply(b, admit, g(cell.clip(sums[3]))))
        return [multiply(b, gate(1, c), squash(c)), c]

    defaults, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_h, initial_c]
    return _unroll(b, step, defaults, x, w, r, bias, lengths, initial, **attributes)
