"""What recording costs, beside Qualcomm's Saver.

    python benchmarks/saver.py MODEL.onnx INPUTS.npz [--repeat N]

Each session is created in a fresh process. Times are the best of N, wall clock.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

import qnn_ep
from qnn_ep.backend.discovery import find_backend
from qnn_ep.saver.render import header_text
from qnn_ep.saver.replay import replay


def open_qualcomm_saver(model: str) -> ort.InferenceSession:
    import onnxruntime_qnn as peer

    ort.register_execution_provider_library(peer.get_ep_name(), peer.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == peer.get_ep_name()]
    options = ort.SessionOptions()
    saver = str(find_backend("saver"))
    options.add_provider_for_devices(
        devices[:1], {"backend_type": "htp", "soc_model": "60", "qnn_saver_path": saver}
    )
    return ort.InferenceSession(model, options)


def run_once(mode: str, model: str, inputs: str) -> None:
    """Leaves the time that creation took, and any dump, in the current folder."""
    qnn_ep.register()
    started = time.perf_counter()
    if mode == "qualcomm":
        session = open_qualcomm_saver(model)
    else:
        session = qnn_ep.session(model, **({"saver_dir": "saver_output"} if mode == "live" else {}))
    Path("seconds").write_text(str(time.perf_counter() - started))
    session.run(None, dict(np.load(inputs)))


def creation_seconds(mode: str, model: Path, inputs: Path, folder: Path) -> float:
    folder.mkdir(exist_ok=True)
    command = [sys.executable, Path(__file__).resolve(), model, inputs, "--child", mode]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return float((folder / "seconds").read_text())


def compile_seconds(dump: Path) -> float:
    started = time.perf_counter()
    subprocess.run(["cc", "-O2", "-w", "-I.", "-c", "saver_output.c"], cwd=dump, check=True)
    return time.perf_counter() - started


def measure(model: Path, inputs: Path, repeat: int, scratch: Path) -> None:
    rounds = [
        [creation_seconds(mode, model, inputs, scratch / mode) for mode in ("off", "live")]
        for _ in range(repeat)
    ]
    off, live = np.min(rounds, axis=0)
    print(f"session creation: {off:.2f} s, and {live:.2f} s recording live ({live / off - 1:+.0%})")

    creation_seconds("qualcomm", model, inputs, scratch / "qualcomm")
    ours, theirs = scratch / "live" / "saver_output", scratch / "qualcomm" / "saver_output"
    (theirs / "QnnInterface.h").write_text(
        header_text("qnn_abi.h") + "QnnEp_GetProviders_t QnnInterface_getProviders;\n"
    )
    for name, dump in (("ours", ours), ("Qualcomm's", theirs)):
        ratio = (dump / "params.bin").stat().st_size / model.stat().st_size
        size = (dump / "saver_output.c").stat().st_size / 1e6
        print(f"{name}: params.bin is {ratio:.3f} times the model")
        print(f"{name}: {size:.2f} MB of C compile in {compile_seconds(dump):.1f} s at -O2")
    for way, compiled in (("Python", False), ("C", True)):
        print(f"replay in {way}: {replay(ours, compiled=compiled).summary}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", type=Path)
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        run_once(args.child, str(args.model), str(args.inputs))
        return
    with tempfile.TemporaryDirectory() as scratch:
        measure(args.model.resolve(), args.inputs.resolve(), args.repeat, Path(scratch))


if __name__ == "__main__":
    main()
