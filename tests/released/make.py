"""Writes the files that users store, with the installed release: python make.py FOLDER"""

import runpy
import sys
from pathlib import Path

import numpy as np

import qnn_ep

# Not imported, since `support` needs modules that a release may have elsewhere.
_SUPPORT = runpy.run_path(str(Path(__file__).parents[1] / "support" / "model.py"))
Model, normal = _SUPPORT["Model"], _SUPPORT["normal"]


def model():
    """Two partitions around a node that stays on the CPU, and an integer input."""
    m = Model()
    x = m.MatMul(m.Gather(normal(10, 8), m.input(np.array([[3, 1, 4, 1]]))), normal(8, 4))
    m.MatMul(m.Neg(x, name="middle"), normal(4, 4))
    return m


def bounded_model():
    """The number of rows depends on the input's value."""
    m = Model()
    rows = m.Range(np.float32(0), m.input(np.array(9, np.float32)), np.float32(1))
    m.Tanh(m.MatMul(m.Unsqueeze(rows, np.array([1])), normal(1, 8, scale=0.1)))
    return m


if __name__ == "__main__":
    folder, m = Path(sys.argv[1]), model()
    folder.mkdir(parents=True)
    source = m.save(folder / "model.onnx")
    qnn_ep.compile_model(source, folder / "beside.onnx", cpu_nodes="middle")
    qnn_ep.compile_model(source, folder / "embedded.onnx", embed=True)
    with qnn_ep.record(folder / "dump"):
        qnn_ep.session(source).run(None, m.feed)
    m = bounded_model()
    qnn_ep.compile_model(m.save(source), folder / "bounded.onnx", inputs=m.feed, bound=16)
    source.unlink()
    for path in (folder / "dump").iterdir():  # `qnn-ep render` makes the rest again.
        if path.name not in ("trace.jsonl", "params.bin"):
            path.unlink()
