"""Every stage of the compiler, in order, with the reason for each position.

    for a graph:      FUSIONS > angles > group QDQ > forms                        `form_units`
    for each unit:    builders > fold QDQ > LEGALIZING > the validator           `finish_unit`
    for a partition:  OPTIMIZATIONS > the boundary > FINAL                       `prepare`

Between the last two, `partition/` groups the units that the backend accepts.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import TypeVar

from qnn_ep.backend.backend import Backend
from qnn_ep.backend.executable import BuildError
from qnn_ep.compiler import builders  # noqa: F401 - importing it registers them, in any order.
from qnn_ep.compiler.boundary import add_boundary
from qnn_ep.compiler.fusions import activation, chains, masks, norms, softmax
from qnn_ep.compiler.fusions.algebra import Algebra
from qnn_ep.compiler.fusions.angles import group_angles
from qnn_ep.compiler.fusions.matcher import Fusion, fuse
from qnn_ep.compiler.fusions.powers import Powers
from qnn_ep.compiler.optimize import (
    affine,
    attention,
    caches,
    columns,
    constant_arithmetic,
    flags,
    groups,
    pads,
    phases,
    rows,
    tables,
    transposes,
)
from qnn_ep.compiler.optimize.cleanup import clean_up
from qnn_ep.compiler.optimize.effort import longer_finalize
from qnn_ep.compiler.optimize.grouped_queries import grouped_queries
from qnn_ep.compiler.optimize.half import half_weights
from qnn_ep.compiler.optimize.layout import optimize_layout
from qnn_ep.compiler.optimize.low_bit import low_bit_weights
from qnn_ep.compiler.optimize.narrow_attention import narrow_attention
from qnn_ep.compiler.optimize.norms import group_norms, quantized_rms_norms, rms_as_layer_norm
from qnn_ep.compiler.partition.probe import shape_derived
from qnn_ep.compiler.partition.remedies import Remedy
from qnn_ep.compiler.quantize.conversions import cancel_conversions
from qnn_ep.compiler.quantize.fold_qdq import fold_qdq
from qnn_ep.compiler.quantize.group_qdq import group_qdq, single_nodes
from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import Rule, Stage, Step
from qnn_ep.compiler.unit import Unit
from qnn_ep.compiler.workarounds import (
    arithmetic,
    conv,
    element_types,
    half,
    indexing,
    limits,
    merged_arithmetic,
    merged_moves,
    normalization,
    pool,
    products,
    quantized_edges,
    quantized_functions,
    quantized_products,
    sampling,
    top_k,
    transposed_conv,
)  # fmt: skip
from qnn_ep.compiler.workarounds.barriers import with_barriers
from qnn_ep.errors import Unsupported
from qnn_ep.ir.graph import Graph
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.options import Options, switched_on

T = TypeVar("T")


def _defined_in(kind: type[T], *modules: ModuleType) -> list[T]:
    """Module by module, each from top to bottom."""
    return [item for module in modules for item in vars(module).values() if isinstance(item, kind)]


def _rules(stage: Stage, *modules: ModuleType) -> list[Rule]:
    return [rule for rule in _defined_in(Rule, *modules) if rule.stage is stage]


# The first that matches at a node wins. `softmax` knows more of a mask than `masks` does, and
# `norms` would take one for a bias.
FUSIONS = _defined_in(Fusion, activation, softmax, masks, norms)

# For each node, the first rule that fires wins, and what it emits starts again from the top.
LEGALIZING = _rules(
    Stage.LEGALIZE,
    limits,  # So that all others see five axes at most, and no empty tensor.
    half,  # It declines or rescales a constant before another rule computes with it.
    arithmetic,
    conv,
    element_types,  # Before `indexing`, which then meets no booleans.
    indexing,
    top_k,
    normalization,
    pool,
    # After the rules for any type, which may split an op into several that these then adjust.
    quantized_functions,
    quantized_products,
    sampling,
    transposed_conv,
)

# Each unit was lowered alone, so conversions and transposes pile up where two meet. These run on
# every backend, and no option turns them off.
TIDYING = (cancel_conversions, clean_up, optimize_layout)

OPTIMIZATIONS = (
    cancel_conversions,
    clean_up,
    # These go by the model's own order of axes, which the layout pass changes.
    group_norms,
    quantized_rms_norms,
    rms_as_layer_norm,
    narrow_attention,
    grouped_queries,
    optimize_layout,
    low_bit_weights,  # Before the others compute with the expanded weights.
    # Fewer nodes first, so that the patterns further down find their ops side by side.
    constant_arithmetic.drop_neutral,
    constant_arithmetic.fold_scales,
    constant_arithmetic.reciprocals,  # On the divisions that did not fold.
    affine.fold_affine,
    affine.fold_quantized_affine,
    columns.split_projections,  # With their biases, which are folded by now.
    columns.shuffle_channels,
    groups.unjoined_channels,
    groups.activation_of_images,
    groups.packed_groups,
    groups.product_of_groups,
    tables.table_lookups,
    flags.running_counts,
    flags.paired_masks,
    pads.pad_in_convolution,  # So that the next sees the convolution as it is.
    phases.space_to_depth,
    phases.strided_signal,
    phases.polyphase,  # It makes plain convolutions, which `fold_time` can take along.
    phases.fold_time,
    phases.dense_taps,  # On the kernels that `fold_time` left.
    caches.scaled_queries,  # The scaling may stand between the keys' Transpose and their product.
    attention.convert_before_moves,
    attention.transposed_keys,
    caches.cache_in_place,  # With the Transpose of the keys out of its way.
    attention.softmax_in_place,
    attention.split_heads,  # It needs the two before it.
    attention.wide_softmax,  # It goes by the shape of one head.
    rows.merge_batches,  # Into the sequences that `tile_rows` takes.
    rows.tile_rows,  # It goes by the shape of one head, too.
    rows.tile_norms,  # On those that are not folded yet.
    transposes.narrow_transposes,  # On those that no other has removed.
    half_weights,  # So late that no other has to see through its casts.
    longer_finalize,
)

# Faults between neighbours. They wait until nothing else will bring two ops together.
FINAL = _rules(
    Stage.FINAL,
    # All but the last replace ops or reorder operands.
    arithmetic,
    conv,
    element_types,
    indexing,
    normalization,
    products,
    quantized_edges,
    sampling,
    merged_arithmetic,
    merged_moves,  # It only adds barriers, and must see the Tiles, Concats and Gathers made above.
)

WORKAROUNDS = [rule for rule in (*LEGALIZING, *FINAL) if rule.fault]


def disabled_workarounds(options: Options) -> list[Rule]:
    names = switched_on("disable_quirks", options.disable_quirks, [r.name for r in WORKAROUNDS])
    return [rule for rule in WORKAROUNDS if rule.name in names]


def chosen_optimizations(options: Options) -> list[Step]:
    optional = [step for step in OPTIMIZATIONS if step not in TIDYING]
    names = switched_on("rewrites", ("all", *options.rewrites), [s.name for s in optional])
    return [step for step in optional if step.name in names]


def new_rewriter(backend: Backend, options: Options) -> Rewriter:
    disabled = disabled_workarounds(options)
    rules = [rule for rule in LEGALIZING if rule not in disabled]
    return Rewriter(backend.target, backend.validator(), rules)


def form_units(graph: SourceGraph, untouchable: Collection[SourceNode]) -> list[Unit]:
    """Fusions go first, since they see through no QuantizeLinear. Forms take what stays float."""
    units = fuse(graph, FUSIONS, untouchable)
    if any(node.op in ("Cos", "Sin") for node in graph.whole.nodes):
        known = shape_derived(graph) | {v.name for v in graph.values.values() if v.is_constant}
        units = group_angles(graph, units, single_nodes(units, untouchable), known)
    units = group_qdq(graph, units, untouchable)
    algebra = Algebra(graph, units, untouchable)
    algebra.group(Powers(algebra).form)  # Before `scaled_sum` takes a sum out of one.
    for form in chains.FORMS:
        algebra.group(partial(form, algebra))
    return algebra.units(units)


def finish_unit(built: Graph, rewriter: Rewriter, remedies: Collection[Remedy] = ()) -> Graph:
    """QDQ is folded before the validator is asked, because some chips accept no float op."""
    graph = fold_qdq(built, rewriter, Remedy.FLOAT in remedies) or rewriter.legalize(built)
    return with_barriers(graph, rewriter) if Remedy.BARRIER in remedies else graph


def prepare(joined: Graph, rewriter: Rewriter, options: Options) -> Graph:
    """The lowered units of a partition, as the backend gets them. Raises `BuildError`."""
    graph = replace(joined, inputs={n: x for n, x in joined.inputs.items() if not x.is_constant})
    chosen = chosen_optimizations(options) if rewriter.target.is_htp else []
    for step in (step for step in OPTIMIZATIONS if step in TIDYING or step in chosen):
        before, graph = graph, rewriter.apply(graph, step)
        if graph is not before and step not in (cancel_conversions, clean_up):
            graph = rewriter.apply(graph, clean_up)
    disabled = disabled_workarounds(options)
    try:
        graph = add_boundary(graph, joined.outputs, rewriter)
        for rule in FINAL:
            graph = graph if rule in disabled else rewriter.apply(graph, rule)
    except Unsupported as error:
        raise BuildError(error) from None
    return graph
