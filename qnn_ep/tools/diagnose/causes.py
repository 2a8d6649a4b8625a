"""Traces each node on the CPU to the refusal behind it, and says what to do about that."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from qnn_ep.compiler.partition.plan import Refusal, RefusedAt
from qnn_ep.ir.source.kinds import RANDOM
from qnn_ep.tools.diagnose.placement import NodeMap, PlacedNode

_CONSEQUENCES = (RefusedAt.COST, RefusedAt.FOLLOWS)
_BUILDER = "Register a builder for it (docs/builders.md), or export the model without it."
_FIXES_BY_STAGE = {
    RefusedAt.NO_BUILDER: _BUILDER,
    RefusedAt.TYPE: "Export the model with a type that QNN has, such as float32 or int32.",
    RefusedAt.SHAPE: "Give the tensor a shape that follows from the shapes of the model's inputs.",
    RefusedAt.VALIDATOR: "Change the type, rank or size that the backend names, or try a "
    "newer SoC.",
    RefusedAt.FINALIZE: "Try another vtcm_mb or soc_model, or record and reduce it "
    "(docs/saver.md).",
    RefusedAt.PRECISION: "None is needed: the work is small. An integer position times constant "
    "frequencies stays on the NPU.",
    RefusedAt.CHECK: "Set the option that the note names. fault_dir writes a dump to report.",
    RefusedAt.COST: "None is needed; keep_small_partitions=1 moves it to the NPU.",
}
_STATIC_SIZE = "Select with a mask and Where, which keep the shape."
_STATIC_RANGES = "Quantize with ranges fixed by calibration (QDQ), not at run time."
_UNROLL = "Export the model with the branch decided or the loop unrolled."
_FEED_NOISE = "Draw the numbers outside the model, and feed them as an input."
_FIXES_BY_OP = {
    **dict.fromkeys(("NonZero", "Compress", "Unique"), _STATIC_SIZE),
    **dict.fromkeys(("DynamicQuantizeLinear", "DynamicQuantizeMatMul"), _STATIC_RANGES),
    **dict.fromkeys(("If", "Loop", "Scan"), _UNROLL),
    **dict.fromkeys(RANDOM, _FEED_NOISE),
    "NonMaxSuppression": "None is needed if it comes last: the CPU suits it.",
}
_FIXES_BY_WORDS = {
    "must be a constant": "Make that input an initializer, or derive it from input shapes alone.",
    "half precision": "Rescale the model so that the constant fits half precision, or quantize it.",
}
# What differs between nodes that are refused for the same reason: names, shapes and sizes.
_PARTICULARS = re.compile(r"'[^']*'|\[[^]]*]|\([^)]*\)|\b\d+\b")


@dataclass(frozen=True, slots=True)
class Cause:
    """Nodes of one op that are refused for one reason, and those that they hold on the CPU."""

    op: str
    stage: str
    reason: str  # That of the first of `nodes`.
    fix: str | None
    nodes: tuple[str, ...]
    followers: tuple[str, ...]
    share: float


def root_causes(placement: NodeMap) -> dict[PlacedNode, PlacedNode]:
    """For each node on the CPU, the one to blame, which may be itself."""
    placed_as = {placed.node: placed for placed in placement.nodes}
    blamed = {
        placed: cause
        for placed in placement.nodes
        if placed.refusal and placed.refusal.cause
        if (cause := placed_as.get(placed.refusal.cause)) and cause.refusal
    }

    def blame_a_neighbour(placed: PlacedNode, neighbours: Iterable[PlacedNode | None]) -> None:
        if placed.refusal and placed.refusal.stage in _CONSEQUENCES and placed not in blamed:
            for other in filter(None, neighbours):
                refusal = other.refusal
                is_cause = refusal and refusal.stage not in _CONSEQUENCES and not refusal.is_offload
                if other in blamed or is_cause:
                    blamed[placed] = other
                    return

    # Work too small for the NPU is stranded by a refusal before it, or else by one after it.
    before = None
    while before != len(blamed):
        before = len(blamed)
        for placed in placement.nodes:
            blame_a_neighbour(placed, map(placement.producers.get, placed.node.reads))
        for placed in reversed(placement.nodes):
            readers = (reader for y in placed.node.outputs for reader in placement.readers[y])
            blame_a_neighbour(placed, map(placed_as.get, readers))

    roots: dict[PlacedNode, PlacedNode] = {}
    for placed in placement.nodes:
        if placed.refusal:
            chain, root = {placed}, placed
            while root not in roots and root in blamed and blamed[root] not in chain:
                chain.add(root := blamed[root])
            roots |= dict.fromkeys(chain, roots.get(root, root))
    return {placed: roots[placed] for placed in placement.nodes if placed in roots}


def group_causes(
    roots: Mapping[PlacedNode, PlacedNode], shares: Mapping[PlacedNode, float]
) -> list[Cause]:
    """The costliest first. Shares too small to tell apart go by their number of nodes."""
    groups: defaultdict[tuple[str, ...], list[PlacedNode]] = defaultdict(list)
    for placed, root in roots.items():
        assert root.refusal
        stage, reason = root.refusal.stage, _PARTICULARS.sub("", root.refusal.reason)
        is_about_op = stage not in (RefusedAt.OPTION, *_CONSEQUENCES)
        groups[stage, root.node.op if is_about_op else "", reason].append(placed)
    causes = []
    for members in groups.values():
        own = sorted((p for p in members if roots[p] is p), key=lambda p: -shares[p])
        refusal = own[0].refusal
        assert refusal
        ops = list(dict.fromkeys(placed.node.op for placed in own))
        causes.append(
            Cause(
                ", ".join(ops if len(ops) <= 3 else [*ops[:3], "..."]),
                refusal.stage.value,
                refusal.reason,
                _fix(refusal),
                tuple(placed.name for placed in own),
                tuple(placed.name for placed in members if roots[placed] is not placed),
                min(sum(shares[placed] for placed in members), 1.0),
            )
        )

    def rank(cause: Cause) -> tuple[float, bool, int]:
        is_harmless = cause.stage in (RefusedAt.OPTION, *_CONSEQUENCES)
        return -round(cause.share, 3), is_harmless, -len(cause.nodes) - len(cause.followers)

    return sorted(causes, key=rank)


def _fix(refusal: Refusal) -> str | None:
    if refusal.stage is RefusedAt.OPTION:
        if refusal.is_offload:
            return "None is needed; offload_graph_io_quantization=0 moves it to the NPU."
        return "Take it out of the option."
    if refusal.stage not in _CONSEQUENCES and refusal.node.op in _FIXES_BY_OP:
        return _FIXES_BY_OP[refusal.node.op]
    by_words = (fix for words, fix in _FIXES_BY_WORDS.items() if words in refusal.reason)
    return next(by_words, _FIXES_BY_STAGE.get(refusal.stage))
