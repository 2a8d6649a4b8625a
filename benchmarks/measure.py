"""One measurement of one provider, in a process of its own. compare.py starts these.

    python measure.py KIND PROVIDER MODEL [KEY=VALUE ...]

The result is written to result.json in the current folder, since the backend prints too.
"""

from __future__ import annotations

import csv
import functools
import importlib
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil

OURS, QUALCOMMS = "qnn_ep", "onnxruntime_qnn"
ESTIMATES = {
    "Simulated (Accelerator exec cycles)": "cycles",
    "Missing Ops (Number of Ops with no Costs associated)": "uncosted",
}
RUNNING_SECONDS = 5

Options = Mapping[str, str]
Result = dict[str, float]


@functools.cache
def register(provider: str) -> list[ort.OrtEpDevice]:
    module = importlib.import_module(provider)
    ort.register_execution_provider_library(module.get_ep_name(), module.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == module.get_ep_name()]


def shared_options() -> Options:
    return {
        "backend_path": importlib.import_module(QUALCOMMS).get_qnn_htp_path(),
        "soc_model": "60",
        "offload_graph_io_quantization": "0",
    }


def open_session(provider: str, model: Path | bytes, options: Options) -> ort.InferenceSession:
    """Both providers are opened alike, on the same HTP library, with no node left to the CPU."""
    devices = register(provider)
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings.add_provider_for_devices(devices[:1], {**shared_options(), **options})
    return ort.InferenceSession(model, settings, enable_fallback=False)


def inputs_of(model: Path) -> dict[str, np.ndarray]:
    return dict(np.load(model.with_suffix(".inputs.npz")))


def cpu_seconds() -> float:
    """Of this process and its workers, living or not."""
    me = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (me, *me.children(recursive=True)))


def opening(provider: str, model: Path, options: Options) -> Result:
    """From importing the provider to an open session."""
    start = cpu_seconds()
    session = open_session(provider, model, options)
    seconds = cpu_seconds() - start
    del session
    return {"seconds": seconds}


def first(provider: str, model: Path, options: Options) -> Result:
    """From importing the provider to the first result."""
    feed, start = inputs_of(model), cpu_seconds()
    session = open_session(provider, model, options)
    session.run(None, feed)
    return {"first": cpu_seconds() - start}


def by_path(provider: str, model: Path, options: Options) -> Result:
    """From importing our provider to a session from `qnn_ep.session`. A run then checks it."""
    feed, start = inputs_of(model), cpu_seconds()
    session = importlib.import_module(provider).session(model, **shared_options(), **options)
    seconds = cpu_seconds() - start
    session.run(None, feed)
    return {"seconds": seconds}


def own_share(provider: str, model: Path, options: Options) -> Result:
    """Opening, with Qualcomm's Saver in place of the compiler. HTP still validates."""
    htp = Path(importlib.import_module(QUALCOMMS).get_qnn_htp_path())
    saver = htp.with_name(htp.name.replace("Htp", "Saver"))
    return opening(provider, model, {**options, "qnn_saver_path": str(saver)})


def cycles(provider: str, model: Path, options: Options) -> Result:
    profiled = {"soc_model": "52", "profiling_level": "basic", "profiling_file_path": "profile.csv"}
    open_session(provider, model, {**profiled, **options})
    with Path("profile.csv").open(newline="") as file:
        found = [(row["Event Identifier"], int(row["Time"])) for row in csv.DictReader(file)]
    return {key: sum(v for n, v in found if n == name) for name, key in ESTIMATES.items()}


def on_cpu(model: Path, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    plain = ort.SessionOptions()
    plain.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, plain, ["CPUExecutionProvider"]).run(None, feed)


def worst_sqnr(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    ratios = [
        np.square(want, dtype="f8").sum() / max(np.square(want - got, dtype="f8").sum(), 1e-30)
        for want, got in zip(expected, actual, strict=True)
    ]
    return 10 * math.log10(min(ratios))


def accuracy(provider: str, model: Path, options: Options) -> Result:
    """Of the worst output, against the CPU provider without graph optimisations.

    For a quantized model, `float_db` is against its float original, and `loss_db` is how much less
    that is than the CPU provider has.
    """
    feed = inputs_of(model)
    expected, actual = on_cpu(model, feed), open_session(provider, model, options).run(None, feed)
    result = {"sqnr_db": worst_sqnr(expected, actual)}
    original = model.with_stem(model.stem.rpartition("_")[0] or model.stem)
    if model.stem.endswith(("w8", "_mixed")) and original.exists():
        exact = on_cpu(original, feed)
        result["float_db"] = worst_sqnr(exact, actual)
        result["loss_db"] = worst_sqnr(exact, expected) - result["float_db"]
    return result


def running(provider: str, model: Path, options: Options) -> Result:
    """The median CPU time of a run, for this provider and for Qualcomm's.

    They take turns run by run: they differ by less than the machine's speed drifts.
    """
    feed = inputs_of(model)
    sessions = {name: open_session(name, model, options) for name in (provider, QUALCOMMS)}
    for session in sessions.values():
        session.run(None, feed)  # The self-check's run.
    times: dict[str, list[float]] = {name: [] for name in sessions}
    while sum(times[provider]) < RUNNING_SECONDS:
        for name, session in sessions.items():
            start = time.process_time()
            session.run(None, feed)
            times[name].append(time.process_time() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


KINDS: dict[str, Callable[[str, Path, Options], Result]] = {
    function.__name__: function
    for function in (opening, first, by_path, own_share, cycles, accuracy, running)
}

if __name__ == "__main__":
    kind, provider, model, *pairs = sys.argv[1:]
    result = KINDS[kind](provider, Path(model), dict(pair.split("=", 1) for pair in pairs))
    Path("result.json").write_text(json.dumps(result))
