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


if __name__ == "__main__":
    folder, m = Path(sys.argv[1]), model()
    folder.mkdir(parents=True)
    source = m.save(folder / "model.onnx")
    qnn_ep.compile_model(source, folder / "beside.onnx", cpu_nodes="middle")
    qnn_ep.compile_model(source, folder / "embedded.onnx", embed=True)
    with qnn_ep.record(folder / "dump"):
        qnn_ep.session(source).run(None, m.feed)
    source.unlink()
    for path in (folder / "dump").iterdir():  # `qnn-ep render` makes the rest again.
        if path.name not in ("trace.jsonl", "params.bin"):
            path.unlink()
