"""What padding costs: a text encoder's estimated cycles in buckets, over those at exact lengths.

The model's inputs are integers of shape [batch, tokens]. Exact lengths are sampled.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import numpy as np
import onnxruntime as ort

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.backend.profile import ESTIMATED_CYCLES
from qnn_ep.compiler.padding.ladder import Role, bucket_of
from qnn_ep.tools.model.inputs import read_outline


def cycles(model: Path, *lengths: int, **options: object) -> int:
    """Of the graph that the last of these runs is given, or with no run of those compiled ahead."""
    session = qnn_ep.session(
        model, soc_model=52, profiling_level="basic", verify="off", worker_process=0, **options
    )
    provider = provider_of(session)
    for length in lengths:
        provider.take_events()
        session.run(None, {x.name: np.ones((1, length), np.int64) for x in session.get_inputs()})
    return sum(e.value for e in provider.take_events() if e.type == ESTIMATED_CYCLES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--longest", type=int, default=512)
    parser.add_argument("--every", type=int, default=23, help="the step between sampled lengths")
    args = parser.parse_args()
    ort.set_default_logger_severity(3)
    names = [spec.name for spec in read_outline(args.model)[0]]
    padded: dict[int, int] = {}
    ratios = []
    for length in range(args.every // 2 + 1, args.longest + 1, args.every):
        bucket = bucket_of(length, Role.LENGTH)[1]
        if bucket not in padded:
            padded[bucket] = cycles(args.model, 2, 3, length)
        exact = cycles(args.model, precompile_shapes=dict.fromkeys(names, (1, length)))
        ratios.append(padded[bucket] / exact)
        print(
            f"{length:5} in {bucket:5}: {padded[bucket]:>11,} / {exact:>11,} = {ratios[-1]:.2f}",
            flush=True,
        )
    print(f"mean {statistics.mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
