"""Finds out what a dynamic model's partitions will do when their sizes keep changing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnxruntime as ort

from qnn_ep._util import progress
from qnn_ep.api import provider_of
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.run.dynamic_node import DynamicNode
from qnn_ep.tools.measure.subject import Subject


def padding_refusals(subject: Subject, session: ort.InferenceSession) -> dict[str, str]:
    """For each partition whose sizes could be changed: why it cannot be padded, or "" if it can.

    The session has run once, and is of no more use afterwards.
    """
    provider = provider_of(session)
    nodes = [node for node in provider.nodes if isinstance(node, DynamicNode) and node.bucketing]
    for node in nodes:
        node.rehearse()
    given = subject.feed(session) if nodes else {}
    for feed in _longer_feeds(session, given) if nodes else ():
        try:
            with progress.step("Trying it at other sizes, on the CPU provider"):
                session.run(None, given)
                session.run(None, feed)
            break
        except ORT_ERRORS:
            continue
    return {
        node.partition.name: node.bucketing.refusal
        for node in nodes
        if node.bucketing and (node.is_paddable or node.bucketing.refusal)
    }


def _longer_feeds(
    session: ort.InferenceSession, feed: Mapping[str, Array]
) -> Iterator[dict[str, Array]]:
    """The feed with its sizes doubled, and with 2 added to each.

    A model may need one size to be the sum of others, which only doubling keeps true, or to be
    one more than another, which only adding does.
    """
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
