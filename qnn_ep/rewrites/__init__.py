"""The table of rewrites that make a legal graph cheaper on HTP, and compute the same function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from qnn_ep.errors import OptionError
from qnn_ep.options import did_you_mean
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.qnn.graph import Graph
from qnn_ep.records import plain_record
from qnn_ep.rewrites import arithmetic, attention, half, phases, rows, tables

ALL = "all"
_fired: ContextVar[set[str]] = ContextVar("fired")


@plain_record
class Rewrite:
    function: Callable[[Graph, Legalizer], Graph]  # Returns the same graph if nothing applies.
    effect: str
    condition: str
    default: bool = True
    tuned: bool = False  # Its gain depends on the model, so tuning tries it both ways.

    @property
    def name(self) -> str:
        return self.function.__name__

    def __call__(self, graph: Graph, legalizer: Legalizer) -> Graph:
        result = self.function(graph, legalizer)
        if result is not graph:
            _fired.get(set()).add(self.name)
        return result


# In the order in which they run.
REWRITES = (
    Rewrite(
        arithmetic.drop_neutral,
        "Drops the adding of zeros, and multiplying or dividing by ones.",
        "The result has the operand's shape and encoding.",
    ),
    Rewrite(
        arithmetic.fold_scales,
        "Moves a scalar factor or divisor into the weights that the operand comes from.",
        "Only moves, conversions and matrix products lie between. In float the factor is from "
        "1/32 to 1, and the weights stay normal in half precision; quantized, the step changes "
        "nothing but the scale.",
    ),
    Rewrite(
        arithmetic.reciprocals,
        "Multiplies instead of dividing by a constant.",
        "At least 1,024 elements, a reciprocal that is normal in half precision, and no rounding "
        "or comparison of the result.",
    ),
    Rewrite(
        tables.table_lookups,
        "Reads only the wanted rows of an embedding table: in pieces of 64 if it is float, and "
        "byte by byte if it is 16-bit.",
        "A constant matrix from 8 Mi floats or 512 Ki 16-bit elements, of which a quarter or less "
        "is read.",
        tuned=True,
    ),
    Rewrite(
        phases.space_to_depth,
        "Runs a convolution of stride 2 with stride 1, on blocks of 2 by 2 pixels.",
        "Up to 4 input channels, even sides from 80, and a kernel from 3 by 3.",
        tuned=True,
    ),
    Rewrite(
        phases.polyphase,
        "Runs a 1-D transposed convolution as a plain one that makes all phases at once.",
        "The stride divides the output's length, the filters are a multiple of 32, and a phase "
        "has up to 7 taps.",
        tuned=True,
    ),
    Rewrite(
        phases.fold_time,
        "Puts 4 steps of a signal side by side as channels, through a run of 1-D convolutions.",
        "Float, up to 32 channels, a length from 1,024 that 4 divides, and a kernel that spans "
        "more than 7 steps.",
        tuned=True,
    ),
    Rewrite(
        phases.dense_taps,
        "Fills the gaps of a dilated 1-D kernel with zeros.",
        "Stride 1, and the kernel spans up to 7 steps.",
        tuned=True,
    ),
    Rewrite(
        attention.transposed_keys,
        "Lets a matrix product transpose its second operand itself.",
        "The operand comes from a Transpose that moves its last axis, and has over 32 columns.",
        tuned=True,
    ),
    Rewrite(
        attention.softmax_in_place,
        "Drops the Reshapes around a Softmax.",
        "They undo each other, and keep the last axis.",
        tuned=True,
    ),
    Rewrite(
        attention.split_heads,
        "Runs attention head by head, on columns of the projections, with no Transpose.",
        "Batch 1, 64 to 1,024 queries (from 128 in 8 bits), and up to 32 heads whose size is a "
        "multiple of 32.",
        tuned=True,
    ),
    Rewrite(
        attention.wide_softmax,
        "Computes an 8-bit Softmax in 16 bits.",
        "SoC 43, 52, 60, 66 or 77; rows of 64 to 192 elements (255 in a single matrix), and at "
        "least as many rows.",
        tuned=True,
    ),
    Rewrite(
        rows.tile_rows,
        "Folds a sequence into 8 stretches, one above the other, to fill HTP's tiles.",
        "From 33 rows. Around a head of attention, if 8 does not divide the rows; around a 1-D "
        "convolution from 128 by 128 channels, also if it is strided or 8-bit.",
        tuned=True,
    ),
    Rewrite(
        half.half_weights,
        "Hands float32 weights and the ops on them over as float16, which saves memory.",
        "A million weights or more, and a chip that computes in half precision anyway.",
    ),
)


def check_rewrite_names(names: Collection[str]) -> None:
    known = [ALL, *(rewrite.name for rewrite in REWRITES)]
    for name in names:
        if (bare := name.removeprefix("-")) not in known:
            raise OptionError(
                f"bad value '{name}' for option 'rewrites'{did_you_mean(bare, known)}"
            )


def chosen(names: Collection[str]) -> list[Rewrite]:
    """The rewrites that are on. Of two names that concern one, the later holds."""
    on = {rewrite.name: rewrite.default for rewrite in REWRITES}
    for name in names:
        bare = name.removeprefix("-")
        on.update(dict.fromkeys(list(on) if bare == ALL else [bare], bare == name))
    return [rewrite for rewrite in REWRITES if on[rewrite.name]]


@contextmanager
def watching() -> Iterator[set[str]]:
    """Collects the names of the rewrites that change a graph on this thread."""
    token = _fired.set(set())
    try:
        yield _fired.get()
    finally:
        _fired.reset(token)
