"""The commands of docs/guide.md, and its C++ program on the oldest ONNX Runtime that it names."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime_qnn
import pytest
from support import Model, command, normal

from qnn_ep.cli.demo import build_model
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.sqnr import sqnr

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "docs" / "guide.md").read_text()


def build_app(folder):
    include = Path(os.environ["ORT_INCLUDE_DIR"])
    (header,) = include.rglob("onnxruntime_cxx_api.h")
    oldest = re.search(r"ONNX Runtime\s(1\.\d+) or later", GUIDE)[1]
    (runtime,) = include.parent.glob(f"lib/libonnxruntime.so.{oldest}.*")
    flags = "-std=c++17", "-Wall", "-Werror", f"-isystem{header.parent}"
    source, linked = (
        ROOT / "examples" / "app" / "main.cpp",
        (runtime, f"-L{runtime.parent}", f"-Wl,-rpath,{runtime.parent}"),
    )
    subprocess.run(["c++", *flags, source, *linked, "-o", folder / "app"], check=True)
    return folder / "app"


def text_model():
    m, shape = Model(), ["batch_size", "sequence_length"]
    ids, weights = (m.input(x, name, shape) for name, x in pair(3).items())
    words = m.Tanh(m.MatMul(m.Gather(normal(50, 64), ids), normal(64, 64, scale=0.1)))
    m.ReduceMean(m.Mul(words, m.Unsqueeze(weights, [2])), [1])
    return m.bytes()


def pair(length):
    return {"ids": np.arange(length)[None] * 7 % 50, "weights": normal(1, length, seed=length)}


def photo(seed):
    return {"image": normal(1, 3, 32, 32, seed=seed)}


@pytest.mark.skipif("ORT_INCLUDE_DIR" not in os.environ, reason="needs ONNX Runtime's C++ package")
def test_from_a_model_to_an_app(tmp_path):
    for folder, model in (("image", build_model()), ("text", text_model())):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.onnx").write_bytes(model)
    for folder, feeds in (("photos", map(photo, range(60))), ("pairs", map(pair, (5, 40)))):
        (tmp_path / folder).mkdir()
        for number, feed in enumerate(feeds):
            np.savez(tmp_path / folder / f"{number}.npz", **feed)
    for line in "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.S)).splitlines():
        done = command(*shlex.split(line)[1:], cwd=tmp_path)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"

    app = build_app(tmp_path), onnxruntime_qnn.get_library_path()

    def run_app(model, feed):
        for name, x in feed.items():
            x.tofile(tmp_path / f"{name}.raw")
        inputs = (f"{name}:{'x'.join(map(str, x.shape))}:{name}.raw" for name, x in feed.items())
        line = [*app, model, "output.raw", *inputs, "soc_model=57"]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)

    cases = [("image.onnx", build_model(), photo(99))]
    cases += (("text.manifest.json", text_model(), pair(length)) for length in (1, 77))
    for compiled, source, feed in cases:
        done = run_app(compiled, feed)
        assert done.returncode == 0, done.stderr
        (expected,) = cpu_session(source).run(None, feed)
        assert sqnr(expected.ravel(), np.fromfile(tmp_path / "output.raw", "f4")) > 25
    assert "no file of the manifest" in run_app("text.manifest.json", pair(129)).stderr
