"""Decides which layers to blame, and confirms it on the model as it really runs."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from qnn_ep._util.search import Budget, minimize
from qnn_ep.tools.diagnose.experiments import Experiments, IsolatedResult
from qnn_ep.tools.diagnose.layers import Piece
from qnn_ep.tools.measure.accuracy import db_of, noise_of
from qnn_ep.tools.results import decibels

# All in dB.
GOOD = 50.0  # As much as a whole model can be expected to keep in half precision.
_WRONG = 35.0  # One layer's rounding stays above this.
_GAIN = 3.0  # The least gain that counts: it halves the power of the error.
_NEAR = 12.0  # A layer whose effect is this close to the loss is a real part of it.
_STANDS_OUT = 6.0
_SUSPECTS = 32
_SEARCH = Budget(seconds=300, attempts=32)


@dataclass(frozen=True, slots=True)
class Blame:
    confirmed: Sequence[Piece] = ()
    sqnr_db: float | None = None  # Of the outputs, with `confirmed` on the CPU.
    unconfirmed: Sequence[Piece] = ()  # Wrong alone, yet not what the outputs suffer from.
    company: Sequence[Piece] = ()  # What shows the fault, if the first culprit alone does not.
    notes: list[str] = field(default_factory=list)


def clamped(value: float) -> float:
    """To the range in which differences matter: below 0 dB, every result is equally useless."""
    return min(max(value, 0.0), 150.0)


def find_culprits(
    bench: Experiments,
    alone: Mapping[Piece, IsolatedResult],
    effects: Mapping[Piece, float],
    exposed_db: float | None,
    repaired: Sequence[Piece],
) -> Blame:
    """`repaired` has the layers that the self-check's search has found."""
    if not repaired:
        return _by_own_errors(bench, alone, effects, exposed_db)
    gained = bench.without(repaired)
    own = _by_own_errors(bench, alone, effects, exposed_db, searches=False)
    if own.confirmed and own.sqnr_db is not None and own.sqnr_db > min(gained, GOOD) - _GAIN:
        return own
    others = [piece for piece in own.unconfirmed if piece not in repaired]
    return Blame(_overflow_first(bench, list(repaired)), gained, others, repaired)


def _by_own_errors(
    bench: Experiments,
    alone: Mapping[Piece, IsolatedResult],
    effects: Mapping[Piece, float],
    exposed_db: float | None,
    *,
    searches: bool = True,
) -> Blame:
    real = clamped(bench.sqnr_db)
    # A difference of one step is a tie that was rounded the other way.
    inexact = [p for p in effects if (steps := alone[p].steps) is None or steps > 1]
    inexact.sort(key=lambda piece: (effects[piece], alone[piece].sqnr_db))
    wrong = [p for p in inexact if alone[p].sqnr_db < _WRONG and effects[p] < GOOD + _NEAR]
    if real >= GOOD:
        return Blame(unconfirmed=wrong)

    typical = statistics.median(map(clamped, effects.values())) if len(effects) >= 8 else math.inf

    def is_suspect(piece: Piece) -> bool:
        effect = clamped(effects[piece])
        stands_out = effect < typical - _STANDS_OUT
        if effect < real + _NEAR:
            return stands_out or piece in wrong
        return stands_out and piece in wrong and effect < GOOD  # Hidden behind a worse fault.

    suspects = list(filter(is_suspect, inexact))
    confirmed, gained = _confirm(bench, suspects[:_SUSPECTS], real)
    if confirmed:
        notes = []
        rest = _summed(effects[piece] for piece in effects if piece not in confirmed)
        if gained is not None and gained < min(rest - _STANDS_OUT, GOOD):
            notes.append(
                "Some loss is left unexplained; compare again with that option to find it."
            )
        others = [piece for piece in wrong if piece not in confirmed]
        return Blame(_overflow_first(bench, confirmed), gained, others, notes=notes)

    if bench.misshapen:  # Any rounding can tip a size over, so a search would blame at random.
        return Blame(unconfirmed=wrong)
    summed = _summed(effects.values())
    promised = max(summed - _STANDS_OUT, clamped(-math.inf if exposed_db is None else exposed_db))
    if promised - real < _STANDS_OUT:
        note = "The loss is spread over many layers."
        return Blame(unconfirmed=wrong, notes=[note])
    pairs = _bad_pairs(bench, alone)
    confirmed, gained = _confirm(bench, list(pairs), real)
    if confirmed:
        others = [piece for piece in wrong if piece not in confirmed]
        notes = list(dict.fromkeys(pairs[piece][1] for piece in confirmed))
        return Blame(confirmed, gained, others, (pairs[confirmed[0]][0], confirmed[0]), notes)
    if not searches:
        return Blame(unconfirmed=wrong)
    return _search(bench, real + min((promised - real) / 2, _NEAR), wrong)


def _overflow_first(bench: Experiments, culprits: list[Piece]) -> list[Piece]:
    """A layer that reads values beyond half precision is the victim of the one that made them."""
    first = culprits[0]
    for piece in reversed(bench.pieces):
        is_read = any(piece.tensor in node.reads for node in first.nodes)
        if is_read and piece in culprits and bench.is_beyond_half(piece):
            first = piece
    return [first, *(piece for piece in culprits if piece is not first)]


def _summed(effects: Iterable[float]) -> float:
    """What these errors add up to, if they do not interact."""
    return min(db_of(noise_of(clamped(effect)) for effect in effects), clamped(math.inf))


def _confirm(
    bench: Experiments, suspects: list[Piece], real: float
) -> tuple[list[Piece], float | None]:
    """The first few suspects that, on the CPU, win back about as much as all of them."""
    if not suspects:
        return [], None
    best = bench.without(suspects)
    if clamped(best) - real < _GAIN:
        return [], None
    enough = max(min(clamped(best), GOOD + _NEAR) - _GAIN / 2, real + _GAIN)
    count = 1
    while count < len(suspects):
        if (gained := bench.without(suspects[:count])) >= enough:
            return suspects[:count], gained
        count *= 2
    return suspects, best


def _bad_pairs(
    bench: Experiments, alone: Mapping[Piece, IsolatedResult]
) -> dict[Piece, tuple[Piece, str]]:
    """The pieces that lose accuracy in one graph with the piece before them, and a note on each."""
    readers: defaultdict[str, list[Piece]] = defaultdict(list)
    for piece in bench.pieces:
        for name in {name for node in piece.nodes for name in node.reads}:
            readers[name].append(piece)
    # A model repeats its blocks, so one pair speaks for all that look the same.
    alike: defaultdict[object, list[tuple[Piece, Piece]]] = defaultdict(list)
    for first in alone:
        if len(readers[first.tensor]) == 1 and (second := readers[first.tensor][0]) in alone:
            shapes = (bench.exact[piece.tensor].shape for piece in (first, second))
            alike[first.op, second.op, *shapes].append((first, second))
    results, groups = {}, {}
    for pairs in alike.values():
        first, second = pairs[0]
        joined = bench.alone([first, second])
        if joined is None or joined.sqnr_db > min(alone[second].sqnr_db - _GAIN, GOOD + _NEAR):
            continue
        apart = bench.alone([second], {first.tensor: alone[first].result})
        if apart and clamped(joined.sqnr_db) < clamped(apart.sqnr_db) - _STANDS_OUT:
            note = (
                f"{second.op} goes wrong right after {first.op}, as when the backend fuses them: "
                f"'{second.main.label}' has {decibels(apart.sqnr_db, ' dB')} in a graph of its "
                f"own, and {decibels(joined.sqnr_db, ' dB')} in one with '{first.main.label}'."
            )
            results[second], groups[second] = joined.result, {b: (a, note) for a, b in pairs}
    effects = bench.effects(results) if results else {}
    # Moving a layer to the CPU also parts its neighbours, so a gain alone would prove little.
    limit = clamped(bench.sqnr_db) + 2 * _NEAR
    harmful = sorted((p for p in effects if effects[p] < limit), key=effects.__getitem__)
    return {piece: entry for second in harmful for piece, entry in groups[second].items()}


def _search(bench: Experiments, bad_below: float, wrong: list[Piece]) -> Blame:
    """The fewest layers that show the loss when they alone are on the NPU."""
    on_npu = [piece for piece in bench.pieces if piece.partition]
    if (floor := bench.without(on_npu)) < bad_below:
        note = (
            f"With every layer on the CPU the outputs still have {decibels(floor, ' dB')}: the "
            "loss comes from ONNX Runtime's own rewrites, or from arithmetic on constants."
        )
        return Blame(unconfirmed=wrong, notes=[note])

    def fails(kept: list[Piece]) -> bool:
        return bench.without([piece for piece in on_npu if piece not in kept]) < bad_below

    found = minimize(on_npu, fails, _SEARCH, lambda piece: piece.main.label)
    gained = bench.without(found.items)
    if len(found.items) > _SUSPECTS or clamped(gained) - clamped(bench.sqnr_db) < _GAIN:
        return Blame(unconfirmed=wrong, notes=["A search could not pin the loss on a few layers."])
    notes = ["The culprits are right alone and go wrong together, so a search found them."]
    if not found.complete:
        notes.append("The search was cut short, so some of the culprits may be innocent.")
    others = [piece for piece in wrong if piece not in found.items]
    return Blame(found.items, gained, others, found.items, notes)
