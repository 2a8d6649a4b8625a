"""Run random networks on the provider, and look for silent wrong results and dead processes.

Each network is warmed up on zeros, and then runs two to four times at magnitudes from 1e-4 to 1e4.
The sizes of a symbolic one change too, so its last runs share a padded graph.
A failure is shrunk, and saved as a case in ONNX's test layout. Exits 1 if there is one.
"""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime as ort
from fuzz_judge import judge
from fuzz_runs import make_case, on_cpu
from isolated import Died, run_isolated

import qnn_ep
from qnn_ep._util.search import Budget, minimize
from qnn_ep.api import provider_of
from qnn_ep.provider.run.buckets import LEAK

FAILURES = ("wrong", "leak", "error", "died")
_TIMEOUT_SECONDS = 600
_SHRINKING = Budget(seconds=120)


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


def run_job(job: Job) -> Result:
    warnings.simplefilter("ignore")
    case, settings = make_case(job.seed, job.number, job.kept), ort.SessionOptions()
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
        nodes = make_case(job.seed, job.number).network.nodes
        kept = minimize(range(len(nodes)), fails, _SHRINKING).items
    case, path = make_case(job.seed, job.number, kept), folder / f"{job.seed}_{job.number}"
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
