"""The commands of docs/guide.md, and its C++ program on Qualcomm's provider."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import onnxruntime_qnn
import pytest
from support import command, normal

from qnn_ep.cli.demo import build_model
from qnn_ep.ir.source.cpu import cpu_session

ROOT = Path(__file__).parents[1]


def build_app(folder):
    (header,) = Path(os.environ["ORT_INCLUDE_DIR"]).rglob("onnxruntime_cxx_api.h")
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(runtime)
    flags = "-std=c++17", "-Wall", "-Werror", f"-isystem{header.parent}", f"-Wl,-rpath,{folder}"
    source = ROOT / "examples" / "app" / "main.cpp"
    subprocess.run(["c++", *flags, source, runtime, "-o", folder / "app"], check=True)
    return folder / "app"


@pytest.mark.skipif("ORT_INCLUDE_DIR" not in os.environ, reason="needs ONNX Runtime's headers")
def test_from_a_model_to_an_app(tmp_path):
    (tmp_path / "model.onnx").write_bytes(build_model())
    (tmp_path / "samples").mkdir()
    for number in range(3):
        np.savez(tmp_path / "samples" / f"{number}.npz", image=normal(1, 3, 32, 32, seed=number))
    lines = re.findall(r"```sh\nqnn-ep (.*)", (ROOT / "docs" / "guide.md").read_text())
    for line in lines:
        done = command(*shlex.split(line), cwd=tmp_path)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"

    image = normal(1, 3, 32, 32, seed=9)
    image.tofile(tmp_path / "input.raw")
    files = onnxruntime_qnn.get_library_path(), "app.onnx", "input.raw", "output.raw"
    subprocess.run([build_app(tmp_path), *files, "soc_model=57"], cwd=tmp_path, check=True)
    (expected,) = cpu_session(build_model()).run(None, {"image": image})
    error = np.fromfile(tmp_path / "output.raw", "f4") - expected[0]
    assert (
        20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(error)) > 25
    )  # The guide's floor.
