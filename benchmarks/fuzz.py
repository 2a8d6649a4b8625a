"""Run random networks on the provider, and look for silent wrong results and dead processes.

Each network runs twice, on other values, so the first run is the self-check's and the second is
not. A symbolic one runs five times, with sizes that change, so the last ones share a padded graph.
A failure is shrunk, and saved as a case in ONNX's test layout. Exits 1 if there is one.
"""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from fuzz_graphs import Network, Shape, draw_network, to_onnx
from isolated import Died, run_isolated

import qnn_ep
from qnn_ep._util.search import Budget, minimize
from qnn_ep.api import provider_of
from qnn_ep.provider.run.buckets import LEAK

Values = dict[str, np.ndarray]
FAILURES = ("wrong", "leak", "error", "died")
_TIMEOUT_SECONDS = 600
_SHRINKING = Budget(seconds=120)
# The judge shares nothing with the self-check. An output is wrong if its error is over a tenth
# of it (20 dB), or one element's is over half, and that is several times the network's own noise:
# what quantizing costs, and what jittering every value does.
_WHOLE, _ONE_ELEMENT, _TIMES_NOISE = 0.1, 0.5, 4.0
_NEGLIGIBLE = 1e-3  # The inputs are about 1 in size.


class Job(NamedTuple):
    seed: int
    number: int
    options: Mapping[str, str]
    kept: tuple[int, ...] | None = None  # The positions of the nodes, while shrinking.


class Result(NamedTuple):
    outcome: str
    detail: str = ""
    remedies: tuple[str, ...] = ()
    is_padded: bool = False


class Case(NamedTuple):
    network: Network
    model: onnx.ModelProto
    jittered: onnx.ModelProto
    feeds: list[Values]
    in_float: list[Values]  # Every value of each run, without quantization.


def on_cpu(model: onnx.ModelProto, feeds: Sequence[Values]) -> list[list[np.ndarray]]:
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = ort.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in feeds]


def all_values(network: Network, shapes: Sequence[Shape], rng: np.random.Generator) -> list[Values]:
    feeds = [{"x": rng.standard_normal(shape).astype("f4")} for shape in shapes]
    names = [node.output for node in network.nodes]
    results = on_cpu(to_onnx(network, exposes_all=True), feeds)
    return [x | dict(zip(names, y, strict=True)) for x, y in zip(feeds, results, strict=True)]


def run_twice(network: Network, rng: np.random.Generator) -> tuple[Network, list[Values]]:
    return network, all_values(network, [network.shapes["x"]] * 2, rng)


def with_changing_sizes(network: Network, rng: np.random.Generator) -> tuple[Network, list[Values]]:
    """On the first drawn axes that three nodes or more can take. The other nodes are dropped."""
    first = np.array(network.shapes["x"])
    for is_changing in (*(rng.random((3, first.size)) < 0.4), np.arange(first.size) == 0):
        steps = [0, *rng.permutation([1, 2, 3, 4])]
        shapes = [
            tuple(first + step * is_changing * rng.integers(1, 3, first.size)) for step in steps
        ]
        declared = [
            None if changes else int(n) for n, changes in zip(first, is_changing, strict=True)
        ]
        for count in range(len(network.nodes), 2, -1) if is_changing.any() else ():
            cut = replace(network, nodes=network.nodes[:count], shapes={"x": declared})
            try:
                values = all_values(cut, shapes, rng)
            except Exception:  # A constant or a Reshape fits only the first size.
                continue
            if all(array.size for run in values for array in run.values()):
                return replace(cut, shapes={x: open_shape(values, x) for x in values[0]}), values
    return run_twice(network, rng)


def open_shape(runs: Sequence[Values], name: str) -> list[int | None]:
    axes = zip(*(run[name].shape for run in runs), strict=True)
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]


def make_case(job: Job) -> Case:
    rng = np.random.default_rng([job.seed, job.number])
    network = draw_network(rng)
    network, values = (with_changing_sizes if network.is_symbolic else run_twice)(network, rng)
    if job.kept is not None:
        network = replace(network, nodes=tuple(network.nodes[index] for index in job.kept))
    ranges = {name: np.concatenate([run[name].ravel() for run in values]) for name in values[0]}
    feeds = [{name: run[name] for name in network.inputs} for run in values]
    return Case(
        network, to_onnx(network, ranges), to_onnx(network, ranges, jitters=True), feeds, values
    )


def rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype="f8"))))


def wrongness(got: np.ndarray, want: np.ndarray, *others: np.ndarray) -> str | None:
    if got.shape != want.shape or not np.isfinite(got).all():
        return "another shape, or not finite"
    error, cost = np.abs(got - want), np.abs(want - np.array(others)).max(0)
    if rms(error) > max(_WHOLE * rms(want), _TIMES_NOISE * rms(cost), _NEGLIGIBLE):
        return f"an error of {rms(error):.3g} on {rms(want):.3g}"
    room = max(_TIMES_NOISE * cost.max(), _NEGLIGIBLE)
    if (far := (error > _ONE_ELEMENT * np.maximum(np.abs(want), rms(want))) & (error > room)).any():
        return f"{far.sum()} of {far.size} elements, first {got[far][0]} for {want[far][0]}"
    return None


def judge(case: Case, results: Sequence[Sequence[np.ndarray]]) -> str | None:
    """An ArgMax is judged by the values that it picks, so that a near tie may go either way."""
    makers = {node.output: node for node in case.network.nodes}
    runs = zip(results, *(on_cpu(m, case.feeds) for m in (case.model, case.jittered)), strict=True)
    for number, (values, run) in enumerate(zip(case.in_float, runs, strict=True), 1):
        for name, *arrays in zip(case.network.outputs, *run, strict=True):
            arrays.append(values[name])
            if makers[name].op == "ArgMax":
                scores = values[str(makers[name].inputs[0])]
                if arrays[0].min() < 0 or arrays[0].max() >= scores.shape[-1]:
                    return f"run {number}, {name}: an index is out of range"
                arrays = [np.take_along_axis(scores, indices, -1) for indices in arrays]
            if why := wrongness(*arrays):
                return f"run {number}, {name}: {why}"
    return None


def run_job(job: Job) -> Result:
    warnings.simplefilter("ignore")
    case, settings = make_case(job), ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    # Otherwise the CPU provider's own 8-bit products saturate on x86-64, in nodes that it is left.
    settings.add_session_config_entry("session.x64quantprecision", "1")
    options = {"offload_graph_io_quantization": 0, "keep_small_partitions": 1, **job.options}
    try:
        session = qnn_ep.session(case.model.SerializeToString(), settings, **options)
        results = [session.run(None, feed) for feed in case.feeds]
    except Exception as error:
        return Result("error", str(error).strip()[-300:])
    provider = provider_of(session)
    remedies = tuple({key for repair in provider.repairs() for key in repair.options})
    is_padded = any(each.padding for node in provider.nodes for each in node.runners)
    if why := judge(case, results):
        return Result("wrong", why, remedies, is_padded)
    # The provider caught the leak and compiled each shape, but a rule of ours is at fault.
    refusals = (
        node.bucketing.refusal
        for node in provider.nodes
        if node.partition.is_dynamic and node.bucketing
    )
    if leak := next((reason for reason in refusals if reason.startswith(LEAK)), None):
        return Result("leak", leak, remedies)
    if remedies:
        return Result("repaired", str(provider.repairs()[0]), remedies, is_padded)
    return Result("partly declined" if provider.refusals() else "right", is_padded=is_padded)


def result_of(answer: Result | Died) -> Result:
    return Result("died", answer.how) if isinstance(answer, Died) else answer


def shrink_and_save(job: Job, outcome: str, folder: Path) -> Path:
    waiting: list[Job] = []  # One process takes the attempts, each as it is put here.
    answers = run_isolated(run_job, iter(waiting.pop, None), 1, _TIMEOUT_SECONDS)

    def fails(kept: list[int]) -> bool:
        waiting.append(job._replace(kept=tuple(kept)))
        return result_of(next(answers)[1]).outcome == outcome

    with closing(answers):
        kept = minimize(range(len(make_case(job).network.nodes)), fails, _SHRINKING).items
    case, path = make_case(job._replace(kept=tuple(kept))), folder / f"{job.seed}_{job.number}"
    for run, (feed, expected) in enumerate(
        zip(case.feeds, on_cpu(case.model, case.feeds), strict=True)
    ):
        data = path / f"test_data_set_{run}"
        data.mkdir(parents=True, exist_ok=True)
        for kind, arrays in (("input", feed.values()), ("output", expected)):
            for index, array in enumerate(arrays):
                onnx.save_tensor(onnx.numpy_helper.from_array(array), data / f"{kind}_{index}.pb")
    onnx.save(case.model, path / "model.onnx")
    return path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--graphs", type=int, default=100, metavar="N")
    add("--first", type=int, default=0, metavar="N", help="the number of the first graph")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="a provider option")
    add("--jobs", type=int, default=os.cpu_count(), help="the number of processes")
    add("--out", type=Path, default=Path("fuzz_cases"), help="the folder for shrunk failures")
    add("--shrink", type=int, default=5, metavar="N", help="how many failures to shrink")
    add("--verbose", action="store_true", help="also print each repair")
    args = parser.parse_args()
    if min(args.graphs, args.jobs) < 1 or min(args.seed, args.first, args.shrink) < 0:
        parser.error("--graphs and --jobs take a number from 1, and the other numbers one from 0")
    if not all("=" in option for option in args.option):
        parser.error("--option takes KEY=VALUE")
    return args


def main() -> int:
    args = parse_arguments()
    options = dict(option.split("=", 1) for option in args.option)
    jobs = (Job(args.seed, args.first + number, options) for number in range(args.graphs))
    outcomes, remedies, failed = Counter[str](), Counter[str](), []
    for job, answer in run_isolated(run_job, jobs, args.jobs, _TIMEOUT_SECONDS):
        result = result_of(answer)
        outcomes[result.outcome] += 1
        remedies.update(result.remedies)
        outcomes["padded"] += result.is_padded
        if result.outcome in FAILURES:
            failed.append((job, result.outcome))
        if result.outcome in FAILURES or (args.verbose and result.detail):
            print(f"graph {job.number}: {result.outcome}: {result.detail}", flush=True)
    counts = (
        f"{outcomes[name]:,} {name}" for name in ("right", "partly declined", "repaired", *FAILURES)
    )
    print(f"{args.graphs:,} graphs: {', '.join(counts)}. {outcomes['padded']:,} were padded")
    used = ", ".join(f"{option} {count}" for option, count in remedies.most_common()) or "none"
    print(f"{outcomes['repaired'] / args.graphs:.1%} were repaired. Remedies: {used}", flush=True)
    for job, outcome in failed[: args.shrink]:
        print(f"graph {job.number} is shrunk to {shrink_and_save(job, outcome, args.out)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
