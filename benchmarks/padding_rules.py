"""Run ONNX's operator cases at sizes that change, and look for padding that leaks.

Each size of a case's inputs is made symbolic in turn. The QNN CPU backend computes, since a small
leak shows in float32. Exits 1 if a padded run is wrong, or the provider caught a leak itself.
"""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from isolated import Died, run_isolated
from operator_cases import Case, all_cases, difference

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.provider.run.buckets import LEAK

_TIMEOUT_SECONDS = 120
_MORE = 0, 3, 8, 1, 6, 2
_LONGEST = 20
FAILURES = ("wrong", "leak", "error")


class Job(NamedTuple):
    case: Case
    size: int  # Every axis of an input that has this size changes, but for short lists of integers.


def is_data(array: np.ndarray) -> bool:
    return array.ndim > 1 or array.dtype != np.int64


def jobs(word: str) -> Iterator[Job]:
    for case in (case for case in all_cases() if word in case.name):
        sizes = {n for array in case.feed.values() if is_data(array) for n in array.shape}
        yield from (Job(case, size) for size in sorted(sizes) if 0 < size <= _LONGEST)


def with_symbols(job: Job) -> bytes:
    model = onnx.load_model_from_string(job.case.model)
    for x in (x for x in model.graph.input if is_data(job.case.feed[x.name])):
        for dim in (dim for dim in x.type.tensor_type.shape.dim if dim.dim_value == job.size):
            dim.dim_param = "size"
    for y in model.graph.output:
        y.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return model.SerializeToString()


def longer(job: Job, more: int) -> dict[str, np.ndarray]:
    feed, rng = dict(job.case.feed), np.random.default_rng(more)
    for name, array in job.case.feed.items():
        for axis in (
            axis for axis, n in enumerate(array.shape) if n == job.size and is_data(array)
        ):
            feed[name] = feed[name].take(rng.integers(0, job.size, job.size + more), axis)
    return feed


def run_job(job: Job) -> tuple[str, str]:
    warnings.simplefilter("ignore")
    model, feeds = with_symbols(job), [longer(job, more) for more in _MORE]
    try:
        reference = cpu_session(model, threads=1)
        expected = [reference.run(None, feed) for feed in feeds]
    except Exception:  # The other operands do not fit.
        return "no case", ""
    if not all(np.isfinite(y).all() for run in expected for y in run):
        return "no case", ""
    results = {}
    for buckets in ("off", "32"):
        settings = ort.SessionOptions()
        settings.log_severity_level, settings.intra_op_num_threads = 4, 1
        options = {"verify": "off", "worker_process": 0, "keep_small_partitions": 1}
        try:
            session = qnn_ep.session(
                model, settings, backend_type="cpu", shape_buckets=buckets, **options
            )
            runs = (session.run(None, feed) for feed in feeds)
            results[buckets] = "wrong", next(filter(None, map(difference, runs, expected)), "")
        except Exception as error:
            results[buckets] = "error", str(error).strip()[-200:]
        if results["off"][1]:
            return "no case", ""
    if results["32"][1]:
        return results["32"]
    nodes = [node for node in provider_of(session).nodes if node.partition.is_dynamic]
    for refusal in filter(None, (node.bucketing.refusal for node in nodes)):
        return "leak" if refusal.startswith(LEAK) else "declined", refusal
    is_padded = any(each.padding for node in nodes for each in node.runners)
    return "padded" if is_padded else "no case", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run every Nth case")
    parser.add_argument(
        "-k", default="", metavar="WORD", help="run the cases with this in the name"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the number of processes")
    args = parser.parse_args()
    counts, chosen = Counter[str](), islice(jobs(args.k), 0, None, args.every)
    for job, answer in run_isolated(run_job, chosen, args.jobs, _TIMEOUT_SECONDS):
        outcome, detail = ("error", answer.how) if isinstance(answer, Died) else answer
        counts[outcome] += 1
        if outcome in FAILURES:
            print(f"{job.case.name}, size {job.size}: {outcome}: {detail}", flush=True)
    print(", ".join(f"{counts[name]:,} {name}" for name in ("padded", "declined", *FAILURES)))
    return int(any(counts[name] for name in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
