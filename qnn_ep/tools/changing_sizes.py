"""Finds out what a dynamic model's partitions will do when their sizes keep changing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnxruntime as ort

from qnn_ep._util.reference import is_from_onnxruntime
from qnn_ep._util.text import some
from qnn_ep.api import provider_of
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.dynamic_node import DynamicNode
from qnn_ep.tools.subject import Subject

_NAMES_SHOWN = 3


def changing_sizes(subject: Subject, session: ort.InferenceSession) -> list[str]:
    """Notes for `explain`. The session has run once, and is of no more use afterwards."""
    provider = provider_of(session)
    nodes = [node for node in provider.nodes if isinstance(node, DynamicNode) and node.bucketing]
    for node in nodes:
        node.rehearses = True
    for feed in _longer_feeds(session, subject.feed(session)) if nodes else ():
        try:
            with subject.progress("Trying it at other sizes, on the CPU provider"):
                session.run(None, feed)
            break
        except Exception as error:
            if not is_from_onnxruntime(error):
                raise
    padded = [node.partition.name for node in nodes if node.is_paddable]
    notes = [
        f"{node.partition.name} is compiled again for each new shape, since padding could leak "
        f"into {node.bucketing.refusal}"
        for node in nodes
        if node.bucketing and node.bucketing.refusal
    ]
    if padded:
        notes.append(
            f"Sizes that keep changing are padded to buckets in {some(padded, _NAMES_SHOWN)}."
        )
    return notes


def _longer_feeds(
    session: ort.InferenceSession, feed: Mapping[str, Array]
) -> Iterator[dict[str, Array]]:
    """Doubling keeps one size the sum of others. Adding keeps it one more than another."""
    axes = [
        (x.name, axis)
        for x in session.get_inputs()
        for axis, size in enumerate(x.shape)
        if not isinstance(size, int)
    ]
    lengths = [(name, axis) for name, axis in axes if axis]
    for times, plus in ((2, 0), (1, 2)) if axes else ():
        longer = dict(feed)
        for name, axis in lengths or axes:
            size = feed[name].shape[axis]
            if size:
                longer[name] = longer[name].take(np.arange(size * times + plus), axis, mode="wrap")
        yield longer
